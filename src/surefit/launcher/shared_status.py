"""Where the supervisors of one run tell each other what they see: a file for each, in the run's output.

The ranks' own network may be what has failed, or may not have formed yet, so it cannot carry this.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from surefit.core.diagnoses import describe
from surefit.launcher.rank_status import Sighting
from surefit.training.result import RunResult

FOLDER = ".ranks"
LEAST_SECONDS_BETWEEN_POSTS = 0.4
FILES_READ_A_SECOND = 100


@dataclass
class Peer:
    """Another supervisor."""

    text: str = ""
    sightings: list[Sighting] = field(default_factory=list)
    verdict: RunResult | None = None
    silence: float = 0.0
    process: psutil.Process | None = None  # if it is on this machine
    has_left: bool = False  # in good order

    @property
    def is_dead(self) -> bool:
        try:
            return bool(self.process and (not self.process.is_running() or self.process.status() == "zombie"))
        except psutil.NoSuchProcess:
            return True


class Board:
    """All reading and writing is in a thread, since a shared file system can hang along with the network."""

    def __init__(self, output: Path, launch: str, first_rank: int) -> None:
        self.peers: dict[str, Peer] = {}
        self.trouble = ""  # the latest error, if the board could not be used
        self._folder = output / FOLDER
        self._pattern = f"{launch}-*.json"
        self._file = self._folder / f"{launch}-{first_rank}-{os.getpid()}.json"
        self._who = {"host": socket.gethostname(), "pid": os.getpid(), "born": psutil.Process().create_time()}
        self._own: dict[str, Any] = {"sightings": [], "verdict": None}
        self._ours: list[Sighting] = []
        self._texts: dict[str, str] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._exchange, name="board", daemon=True)
        self._thread.start()

    def post(self, sightings: list[Sighting], verdict: RunResult | None = None) -> None:
        self._ours = sightings
        self._own = {"sightings": list(map(asdict, sightings)), "verdict": verdict and asdict(verdict)}

    def look(self, seconds: float, patience: float) -> list[Sighting]:
        """The other supervisors' ranks. `seconds` have passed since the last look."""
        texts, seen = self._texts, []
        for name in texts.keys() | self.peers.keys():
            peer = self.peers.setdefault(name, Peer())
            peer.silence += seconds
            peer.has_left = name not in texts
            if not peer.has_left and texts[name] != peer.text:
                self._hear(peer, texts[name])
            pairs = zip(self._ours, peer.sightings, strict=False)
            if any(ours.disowns(theirs) or theirs.disowns(ours) for ours, theirs in pairs):
                del self.peers[name]
            elif not peer.verdict and peer.is_dead:
                seen += [replace(sighting, condition="gone") for sighting in peer.sightings]
            elif not peer.verdict and peer.silence > patience:
                seen += [replace(sighting, condition="unreachable") for sighting in peer.sightings]
            else:
                seen += peer.sightings
        return seen

    def close(self) -> None:
        """Ends any supervisor on this machine that is frozen, since its launcher would wait for it."""
        for peer in self.peers.values():
            with suppress(psutil.NoSuchProcess):
                if peer.process and not peer.verdict and peer.process.status() == psutil.STATUS_STOPPED:
                    peer.process.kill()
        self._closing.set()
        self._thread.join(3)

    def _hear(self, peer: Peer, text: str) -> None:
        post = json.loads(text)
        if not peer.text and post["host"] == self._who["host"]:
            with suppress(psutil.NoSuchProcess):  # it is in another container
                process = psutil.Process(post["pid"])
                peer.process = process if process.create_time() == post["born"] else None
        peer.text, peer.silence = text, 0.0
        peer.sightings = list(map(Sighting.from_values, post["sightings"]))
        peer.verdict = post["verdict"] and RunResult(**post["verdict"])

    def _exchange(self) -> None:
        stale: dict[str, str] | None = None  # a killed run leaves its files, and those never change
        posted_verdict = False
        while not (self._closing.is_set() and posted_verdict):
            try:
                texts = self._read()
                stale = texts if stale is None else stale
                self._texts = {name: text for name, text in texts.items() if stale.get(name) != text}
                posted_verdict = bool(self._own["verdict"]) or self._closing.is_set()
                if self._own["sightings"]:
                    self._write(self._who | self._own | {"time": time.time()})
            except OSError as error:
                self.trouble, posted_verdict = describe(error), True
            self._closing.wait(max(LEAST_SECONDS_BETWEEN_POSTS, len(self._texts) / FILES_READ_A_SECOND))
        with suppress(OSError):  # the last to leave removes the folder
            dead = [name for name, peer in list(self.peers.items()) if not peer.verdict and peer.is_dead]
            left_before = [name for name in stale or () if name not in self._texts]
            for name in [self._file.name, *dead, *left_before]:
                (self._folder / name).unlink(missing_ok=True)
            self._folder.rmdir()

    def _read(self) -> dict[str, str]:
        texts = {}
        for file in set(self._folder.glob(self._pattern)) - {self._file}:
            with suppress(FileNotFoundError):  # its supervisor has just left
                texts[file.name] = file.read_text(encoding="utf-8")
        return texts

    def _write(self, post: dict[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps(post), encoding="utf-8")
        partial.replace(self._file)
