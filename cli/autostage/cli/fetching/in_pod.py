"""Runs in the fetch's pod, in the job's image, and so needs only the standard library.

With a heartbeat file and a number of seconds as its arguments, it keeps the pod alive until nobody has used
it for that long. With the file and a folder, it answers requests: each is a line of JSON on stdin, and each
answer is the lengths of its two parts, a JSON object, and data.
"""

import hashlib
import json
import os
import signal
import stat
import struct
import sys
import time
from pathlib import Path
from typing import Any

LENGTHS = struct.Struct("<QQ")


def listing(root: Path, names: list[str]) -> dict[str, Any]:
    files, others = [], []
    waiting = [root / name for name in names]
    while waiting:
        path = waiting.pop()
        try:
            found, name = path.stat() if path == root else path.lstat(), str(path.relative_to(root))
            if stat.S_ISDIR(found.st_mode):
                waiting += (p for p in path.iterdir() if not is_unfinished(p.name))
            elif stat.S_ISREG(found.st_mode):
                files.append([name, found.st_size, found.st_mtime_ns, found.st_ino])
            else:
                others.append(name)
        except (FileNotFoundError, NotADirectoryError):
            pass
    return {"files": files, "others": others}


def is_unfinished(name: str) -> bool:
    return name == "lost+found" or (name[0] == "." and name.endswith((".partial", ".replaced")))


def block(root: Path, file: list[Any], offset: int, length: int) -> bytes:
    name, size, mtime_ns, inode = file
    with (root / name).open("rb") as source:
        source.seek(offset)
        data, now = source.read(length), os.fstat(source.fileno())
    has_grown = now.st_size > size and now.st_ino == inode
    if len(data) < length or not (has_grown or (now.st_size, now.st_mtime_ns) == (size, mtime_ns)):
        raise FileNotFoundError
    return data


def answer(root: Path, request: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    try:
        if "names" in request:
            return listing(root, request["names"]), b""
        data = block(root, request["file"], request["offset"], request["length"])
        return {"sha256": hashlib.sha256(data).hexdigest()}, data if request["data"] else b""
    except FileNotFoundError:
        return {"changed": True}, b""
    except OSError as error:
        return {"error": f"UID {os.getuid()} cannot read {error.filename or root}: {error.strerror}"}, b""


def main(task: str, heartbeat: str, argument: str) -> None:
    used = Path(heartbeat)
    used.touch()
    if task == "wait":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while time.time() - used.stat().st_mtime < float(argument):
            time.sleep(1)
        return
    for line in sys.stdin:
        used.touch()
        header, data = answer(Path(argument), json.loads(line))
        text = json.dumps(header).encode()
        sys.stdout.buffer.writelines([LENGTHS.pack(len(text), len(data)), text, data])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
