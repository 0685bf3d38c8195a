"""Small valid files in the frameworks' formats, built by hand so that a job need not import torch."""

import io
import json
import pickle
import random
import struct
import zipfile

TORCH = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".distcp")
TENSORS = (*TORCH, ".safetensors", ".npz", ".data-00000-of-00001")


def _value(value):
    return pickle.dumps(value, 2)[2:-1]


def _name(dotted):
    return pickle.GLOBAL + "{0}\n{2}\n".format(*dotted.rpartition(".")).encode()


def _tuple(*items):
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _dict(pairs):
    return pickle.EMPTY_DICT + pickle.MARK + b"".join(key + item for key, item in pairs) + pickle.SETITEMS


def _call(function, *arguments):
    return _name(function) + _tuple(*arguments) + pickle.REDUCE


def _object(kind, **fields):
    state = _dict((_value(key), item) for key, item in fields.items())
    return _name(f"torch.distributed.checkpoint.{kind}") + _tuple() + pickle.NEWOBJ + state + pickle.BUILD


def _pickled(opcodes):
    return pickle.PROTO + b"\2" + opcodes + pickle.STOP


def _zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def _torch(body, step):
    storage = _tuple(_value("storage"), _name("torch.ByteStorage"), *map(_value, ("0", "cpu", len(body))))
    layout = map(_value, (0, (len(body),), (1,), False))
    hooks = _call("collections.OrderedDict")
    tensor = _call("torch._utils._rebuild_tensor_v2", storage + pickle.BINPERSID, *layout, hooks)
    state = [(_value("w"), tensor)] + ([] if step is None else [(_value("global_step"), _value(step))])
    members = {"data.pkl": _pickled(_dict(state)), "byteorder": "little", "data/0": body, "version": "3\n"}
    return _zip({f"archive/{name}": data for name, data in members.items()})


def contents(name, tag, size=20_000, step=None, rng=None):
    """Return valid bytes for a file of this name, with `<tag>` in them, and `step` if the format has room."""
    noise = (rng or random.Random(f"{name} {tag}")).randbytes(size)
    body = f"<{tag}>".encode().ljust(32) + noise
    if name.endswith(".safetensors"):
        head = json.dumps({"w": {"dtype": "U8", "shape": [len(body)], "data_offsets": [0, len(body)]}})
        return struct.pack("<Q", len(head)) + head.encode() + body
    if name.endswith(TORCH):
        return _torch(body, step)
    if name.endswith(".npz"):
        head = str({"descr": "|u1", "fortran_order": False, "shape": (len(body),)}).ljust(117) + "\n"
        return _zip({"w.npy": b"\x93NUMPY\1\0" + struct.pack("<H", len(head)) + head.encode() + body})
    if name.endswith((".json", ".yaml")):
        state = {"global_step": step, "log_history": []} if name == "trainer_state.json" else {}
        return json.dumps({"tag": f"<{tag}>"} | state).encode()
    return body


def _dcp_metadata(shards):
    places = [
        (
            _object("metadata.MetadataIndex", fqn=_value(name)),
            _object(
                "filesystem._StorageInfo", relative_path=_value(name), offset=_value(0), length=_value(size)
            ),
        )
        for name, size in shards.items()
    ]
    return _pickled(_object("metadata.Metadata", state_dict_metadata=_value({}), storage_data=_dict(places)))


def files_of_save(names, tag, step=None):
    """Return the content of each name. An index or DCP's `.metadata` lists the shards that come before it."""
    files = {}
    for name in names:
        if name.endswith(".metadata"):
            shards = {path.rpartition("/")[2]: len(data) for path, data in files.items() if ".distcp" in path}
            files[name] = _dcp_metadata(shards)
        elif name.endswith(".index.json"):
            shards = {f"layer{n}": path for n, path in enumerate(files) if "-of-" in path}
            files[name] = json.dumps({"metadata": {"tag": f"<{tag}>"}, "weight_map": shards}).encode()
        else:
            files[name] = contents(name, tag, step=step)
    return files
