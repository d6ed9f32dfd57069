"""What each rank of `horovod.run` runs. The call and its outcome pass through a private folder."""

import contextlib
import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle


def main() -> None:
    folder, rank = Path(sys.argv[1]), os.environ["HOROVOD_RANK"]
    callers_path, call = pickle.loads((folder / "call").read_bytes())
    # The function may come from a module that only the caller's path finds.
    sys.path += [entry for entry in callers_path if entry not in sys.path]
    try:
        func, args, kwargs = pickle.loads(call)
        (folder / f"result.{rank}").write_bytes(cloudpickle.dumps(func(*args, **kwargs)))
    except Exception as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        (folder / f"error.{rank}").write_bytes(pickle.dumps((traceback.format_exc(), pickled)))
        raise


if __name__ == "__main__":
    main()
