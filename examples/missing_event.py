"""Find a missing event in hand-written stream code, with the simulator.

On a GPU the faulty version is wrong only when the timing is unlucky. The simulator reports it
every time, and names both lines.
"""

import numpy as np

import anabranch as ab

GPUS = ab.available_devices()[1:]


def energy(chunks, device, with_event):
    """Upload on one stream, while another computes on the chunk before."""
    copy, compute = ab.Stream(device), ab.Stream(device)
    totals = []
    for chunk in chunks:
        with copy:
            samples = ab.to_device(chunk, device)
        if with_event:
            compute.wait(copy.record())
        ab.record_stream(samples, compute)  # Or the next upload could get its memory too early.
        with compute:
            totals.append((samples * samples).sum())
    with compute:
        return ab.to_host(sum(totals))


def main():
    chunks = np.random.default_rng(0).normal(size=(8, 4096))

    print("Without the event, on sim:0, a simulated GPU:")
    try:
        energy(chunks, "sim:0", with_event=False)
    except ab.RaceError as race:
        print(f"  {race}")
    else:
        raise SystemExit("the simulator missed the race")

    for device in ["sim:0", *GPUS[:1]]:
        np.testing.assert_allclose(energy(chunks, device, with_event=True), (chunks**2).sum())
        kind = "a GPU" if device in GPUS else "a simulated GPU"
        print(f"With it, on {device}, {kind}: the serial answer")


if __name__ == "__main__":
    main()
