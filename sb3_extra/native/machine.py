"""Turn LLVM IR into machine code for this processor, and keep it for this process and for later ones."""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
import platformdirs

#: A kernel's source calls its function this. It takes one pointer, to its arguments, each a word of 8 bytes.
ENTRY = "@kernel"
_DIGEST_SIZE = 32


class Processor(NamedTuple):
    name: str
    #: In LLVM's notation, such as "+avx2,+fma".
    features: str
    is_x86: bool

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def has_bfloat16(self) -> bool:
        return self.has("avx512bf16")

    @property
    def lanes(self) -> int:
        """The float32 numbers in a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4


@functools.cache
def host() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't list them on every system. The processor's name then stands for them.
        features = ""
    return Processor(llvm.get_host_cpu_name(), features, llvm.get_process_triple().startswith("x86"))


class Cache:
    """Object code on disk. It gets run, so it is only ever read from a folder that nobody else can write to."""

    def __init__(self, folder: Path) -> None:
        self.folder: Path | None = None
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.stat()
            if os.name == "nt" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
                self.folder = folder

    @classmethod
    def of_user(cls) -> "Cache":
        return cls(platformdirs.user_cache_path("sb3-extra") / "kernels")

    def get(self, name: str, make: Callable[[], bytes]) -> bytes:
        """A file that is missing or damaged is made again, and one that can't be written is done without."""
        if self.folder is None:
            return make()
        with contextlib.suppress(OSError):
            content = (self.folder / name).read_bytes()
            if hashlib.sha256(code := content[_DIGEST_SIZE:]).digest() == content[:_DIGEST_SIZE]:
                return code
        code = make()
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            (Path(scratch) / name).write_bytes(hashlib.sha256(code).digest() + code)
            os.replace(Path(scratch) / name, self.folder / name)
        return code


class Machine:
    """Compiles kernels for one processor. Their code lives as long as it does."""

    def __init__(self, processor: Processor, cache: Cache) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.processor, self._cache, self._lock = processor, cache, threading.Lock()
        target = llvm.Target.from_triple(triple := llvm.get_process_triple())
        self._target = target.create_target_machine(processor.name, processor.features, opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target)
        generator = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
        self._identity = f"{llvmlite.__version__} {triple} {processor} {hashlib.sha256(generator).hexdigest()}"
        self._addresses: dict[Hashable, int] = {}

    def kernel(self, write: Callable[..., str], *variant: Hashable) -> int:
        """The address of the function whose source is ``write(processor, *variant)``."""
        key = write, variant
        if key not in self._addresses:
            with self._lock:
                self._addresses[key] = self._addresses.get(key) or self._load(write, variant)
        return self._addresses[key]

    def _load(self, write: Callable[..., str], variant: tuple) -> int:
        name = "k" + hashlib.sha256(f"{self._identity} {write.__name__} {variant}".encode()).hexdigest()[:40]
        code = self._cache.get(name, lambda: self._compile(write(self.processor, *variant).replace(ENTRY, "@" + name)))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return self._engine.get_function_address(name)

    def _compile(self, source: str) -> bytes:
        """The source is vectorised already, so it needs none of LLVM's slow optimisations, only its code generator."""
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = self._target.triple, str(self._target.target_data)
        module.verify()
        return self._target.emit_object(module)


@functools.cache
def host_machine() -> Machine:
    return Machine(host(), Cache.of_user())
