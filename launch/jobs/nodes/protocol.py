"""How the nodes of a job find each other, and what they say. Node 0 decides, and the others follow.

Node 0 writes a notice, with its address, into the run folder, which every node must see. Each other node calls in
there. Over that link, each side then repeats a dictionary:

- Node 0's orders: `launch`, which counts the launches of the ranks, their `port`, and the `check` that they are
  to make, if any; `question`, which counts the times that it has asked what the ranks are doing; and at the end
  `over`, with the reason.
- A follower's state: `node`, `job`, `host` and `release`; `stopping`, if it has had a signal; `failure`, the launch
  that failed there and why; and `statuses`, its answer to the question that `answered` numbers.
"""

from pathlib import Path

from ....trainer.run.folder import RunFolder

VERSION = 1  # of the notice


def notice_of(folder: RunFolder) -> Path:
    return folder.path / ".node-0.json"
