"""Reads event files with TensorBoard's own reader."""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars(folder: str) -> dict[str, dict[str, list[float]]]:
    events = EventAccumulator(folder).Reload()
    return {
        tag: {
            "steps": [one.step for one in events.Scalars(tag)],
            "values": [one.value for one in events.Scalars(tag)],
        }
        for tag in events.Tags()["scalars"]
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
