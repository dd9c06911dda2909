"""Reading a saved profile back, as a viewer would."""

import itertools
import json
from collections import defaultdict
from types import SimpleNamespace


def read(profile, folder):
    """The slices and the runs, by their starts. Slices on a lane must follow or nest."""
    profile.save(folder / "trace.json")
    trace = json.loads((folder / "trace.json").read_bytes())
    events = trace["traceEvents"]
    groups = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    lanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [
        SimpleNamespace(
            name=event["name"],
            kind=event["cat"],
            group=groups[event["pid"]],
            lane=lanes[event["tid"]],
            start=round(event["ts"] * 1e3),
            end=round((event["ts"] + event["dur"]) * 1e3),
            args=event["args"],
        )
        for event in events
        if event["ph"] == "X"
    ]
    slices.sort(key=lambda found: (found.start, -found.end))
    by_lane = defaultdict(list)
    for found in slices:
        assert 0 <= found.start <= found.end
        by_lane[found.group, found.lane].append(found)
    for lane in by_lane.values():
        for first, second in itertools.pairwise(lane):
            assert first.end <= second.start or second.end <= first.end
    return SimpleNamespace(
        slices=slices,
        host=[s for s in slices if s.group == "host" and "resumed" not in s.args],
        device=[s for s in slices if s.group != "host"],
        runs=[SimpleNamespace(name=e["name"], **e["args"]) for e in events if e["ph"] == "b"],
        notes=trace["otherData"]["notes"],
    )


def names(slices):
    return [found.name for found in slices]


def only(slices, name):
    (found,) = (found for found in slices if found.name == name)
    return found
