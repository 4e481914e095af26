"""Stands in for hipBLAS, hipFFT and hipSOLVER, behind AMD's real bindings. Importing installs it.

Each function gets its arguments under the names in AMD's declaration, so one that is out of place
gives a wrong result. SciPy's LAPACK does the work, on copies of the rig's memory.
"""

import ctypes
import functools
import importlib
import itertools
import re
import subprocess
import tempfile
import traceback
from types import SimpleNamespace

import numpy as np
from rocm.bindings import hip, hipblas, hipfft, hipsolver
from scipy.linalg import lapack

from halden_hip import runtime

SONAMES = {
    "hipblas": "libhipblas.so.3.1",
    "hipfft": "libhipfft.so.0.1",
    "hipsolver": "libhipsolver.so.1.0",
}
DTYPES = {"S": "f", "D": "d", "C": "F", "Z": "D"}
SCALARS = {"int": ctypes.c_int, "signed char": ctypes.c_char}
SCALARS |= dict.fromkeys(("long long", "size_t", "hipblasStride"), ctypes.c_longlong)
#: The elements of each workspace.
WORK = 37
handles, numbers = {}, itertools.count(1)


class Memory:
    """Arrays on the device, which are written back when the call ends."""

    def __init__(self):
        self.arrays = []

    def strided(self, address, dtype, shape, steps, writes=True):
        span = 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
        flat = np.empty(span, dtype)
        self._copy(flat.ctypes.data, address, flat.nbytes)
        self.arrays += [(address, flat)] * writes
        return np.lib.stride_tricks.as_strided(flat, shape, [s * flat.itemsize for s in steps])

    def vector(self, address, dtype, n, writes=True):
        return self.strided(address, dtype, (n,), (1,), writes)

    def matrix(self, address, dtype, rows, columns, leading):
        assert leading >= rows
        return self.strided(address, dtype, (rows, columns), (1, leading))

    def table(self, address, count):
        return self.vector(address, "u8", count, False).tolist()

    def spoil(self, address, dtype, n):
        assert address % 256 == 0
        self.vector(address, dtype, n).view("u1")[:] = 0xEE

    def write_back(self):
        for address, flat in self.arrays:
            self._copy(address, flat.ctypes.data, flat.nbytes)

    def _copy(self, dst, src, nbytes):
        runtime.load().call(hip.hipMemcpy, dst, src, nbytes, hip.hipMemcpyKind.hipMemcpyDefault)


def create(out):
    ctypes.c_void_p.from_address(out).value = number = next(numbers)
    handles[number] = SimpleNamespace(workspace=(None, 0))


def gemm(
    mem,
    t,
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    ap,
    lda,
    bp,
    ldb,
    beta,
    cp,
    ldc,
    stridea=0,
    strideb=0,
    stridec=0,
    batchcount=1,
):
    def read(address, op, rows, columns, leading, stride):
        assert leading >= (rows if op == "N" else columns)
        steps = (1, leading) if op == "N" else (leading, 1)
        return mem.strided(address, t, (batchcount, rows, columns), (stride, *steps), False)

    scalar = np.result_type(t, "f") if np.dtype(t).kind != "V" else np.dtype("f")
    factors = [np.frombuffer(ctypes.string_at(at, scalar.itemsize), scalar) for at in (alpha, beta)]
    assert factors == [1, 0]
    if handle.workspace[1]:
        mem.spoil(sum(handle.workspace) - 256, "u1", 256)
    a, b = read(ap, transa, m, k, lda, stridea), read(bp, transb, k, n, ldb, strideb)
    mem.strided(cp, t, (batchcount, m, n), (stridec, 1, ldc))[:] = a.astype(scalar) @ b.astype(
        scalar
    )


def gemm_ex(mem, a, atype, b, btype, c, ctype, computetype, algo, **rest):
    assert (btype, ctype, computetype, algo) == (atype, atype, "32F", "DEFAULT")
    dtype = np.float16 if atype == "16F" else importlib.import_module("ml_dtypes").bfloat16
    gemm(mem, dtype, ap=a, bp=b, cp=c, **rest)


def make_plan(mem, plan, rank, n, type, worksize, **layout):
    def read(address):
        return list((ctypes.c_longlong * rank).from_address(address))

    assert plan.allocates is False
    vars(plan).update(layout, n=read(n), type=type, area=None)
    plan.inembed, plan.onembed = read(plan.inembed), read(plan.onembed)
    ctypes.c_size_t.from_address(worksize).value = WORK


def execute(kind, mem, plan, idata, odata, direction=None):
    def view(address, letter, embed, stride, distance, writes):
        shape = [
            *plan.n[:-1],
            plan.n[-1] // 2 + 1 if letter in "CZ" and not direction else plan.n[-1],
        ]
        steps = [stride * int(np.prod(embed[axis + 1 :])) for axis in range(len(shape))]
        assert address % np.dtype("D" if "Z" in kind else "F").itemsize == 0
        dtype = (DTYPES | {"R": "f"})[letter]
        return mem.strided(address, dtype, (plan.batch, *shape), (distance, *steps), writes)

    assert kind == plan.type
    mem.spoil(plan.area, "u1", WORK)
    x = view(idata, kind[0], plan.inembed, plan.istride, plan.idist, True)
    out = view(odata, kind[2], plan.onembed, plan.ostride, plan.odist, True)
    axes = range(1, x.ndim)
    if direction == hipfft.HIPFFT_BACKWARD:
        out[:] = np.fft.ifftn(x, axes=axes, norm="forward")
    elif kind[2] in "RD":
        out[:] = np.fft.irfftn(x, plan.n, axes, "forward")
    else:
        out[:] = (np.fft.fftn if direction else np.fft.rfftn)(x, axes=axes)
    x[:] = np.nan  # As rocFFT may do.


def routine(name, t):
    return lapack.get_lapack_funcs(name, dtype=t)


def getrf(mem, t, handle, m, n, a, lda, work, devipiv, devinfo):
    x = mem.matrix(a, t, m, n, lda)
    x[:], pivots, mem.vector(devinfo, "i", 1)[0] = routine("getrf", t)(x)
    mem.vector(devipiv, "i", n)[:] = pivots + 1


def getrs(mem, t, handle, trans, n, nrhs, a, lda, devipiv, b, ldb, devinfo):
    assert trans == "N"
    x, pivots = mem.matrix(b, t, n, nrhs, ldb), mem.vector(devipiv, "i", n) - 1
    x[:] = routine("getrs", t)(mem.matrix(a, t, n, n, lda), pivots, x)[0]
    mem.vector(devinfo, "i", 1 if devinfo else 0)[:] = 0


def getrf_batched(mem, t, handle, n, a, lda, ipiv, info, batchcount):
    for at, each in enumerate(mem.table(a, batchcount)):
        getrf(mem, t, handle, n, n, each, lda, None, ipiv + 4 * n * at, info + 4 * at)


def getrs_batched(mem, t, handle, a, ipiv, b, info, batchcount, **rest):
    ctypes.c_int.from_address(info).value = 0
    for at, pair in enumerate(zip(mem.table(a, batchcount), mem.table(b, batchcount), strict=True)):
        pivots = ipiv + 4 * rest["n"] * at
        getrs(mem, t, handle, a=pair[0], devipiv=pivots, b=pair[1], devinfo=0, **rest)


def potrf(mem, t, handle, uplo, n, a, lda, devinfo, work=None, lwork=None):
    x = mem.matrix(a, t, n, n, lda)
    x[:], mem.vector(devinfo, "i", 1)[0] = routine("potrf", t)(x, uplo == "LOWER", False)


def potrf_batched(mem, t, a, devinfo, batch_count, **rest):
    for at, each in enumerate(mem.table(a, batch_count)):
        potrf(mem, t, a=each, devinfo=devinfo + 4 * at, **rest)


def geqrf(mem, t, handle, m, n, a, lda, tau, work, lwork, devinfo):
    x = mem.matrix(a, t, m, n, lda)
    x[:], mem.vector(tau, t, min(m, n))[:], _, mem.vector(devinfo, "i", 1)[0] = routine("geqrf", t)(
        x
    )


def ormqr(mem, t, handle, side, trans, m, n, k, a, lda, tau, c, ldc, work, lwork, devinfo):
    x, given = mem.matrix(c, t, m, n, ldc), (mem.matrix(a, t, m, k, lda), mem.vector(tau, t, k))
    x[:], _, mem.vector(devinfo, "i", 1)[0] = routine("ormqr", t)(side[0], trans, *given, x, n)


def syevd(mem, t, handle, jobz, uplo, n, a, lda, w, work, lwork, devinfo, params=0, batch_count=1):
    x = mem.strided(a, t, (batch_count, n, n), (n * lda, 1, lda))
    values, vectors = np.linalg.eigh(x, uplo[0])
    mem.vector(w, t.lower(), values.size)[:], x[:] = values.ravel(), vectors * (jobz == "VECTOR")
    mem.vector(devinfo, "i", batch_count)[:] = 0


def gesvd(mem, t, handle, jobu, jobv, m, n, a, lda, s, u, ldu, v, ldv, work, lwork, rwork, devinfo):
    assert m >= n
    assert jobu == jobv
    left, mem.vector(s, t.lower(), n)[:], right = np.linalg.svd(
        mem.matrix(a, t, m, n, lda), jobu == b"A"
    )
    if jobu != b"N":
        mem.matrix(u, t, *left.shape, ldu)[:], mem.matrix(v, t, n, n, ldv)[:] = left, right
    mem.spoil(rwork, t.lower(), n)
    mem.vector(devinfo, "i", 1)[0] = 0


def buffer_size(mem, t, lwork, **rest):
    ctypes.c_int.from_address(lwork).value = WORK


def setter(field, convert=lambda value: value):
    return lambda mem, **given: setattr(
        given.pop(next(iter(given))), field, convert(*given.values())
    )


FUNCTIONS = {
    "hipblasSetAtomicsMode": setter("atomics"),
    "hipblasSetWorkspace": setter("workspace", lambda *both: both),
    "hipblasGemmStridedBatchedEx": gemm_ex,
    "hipfftSetAutoAllocation": setter("allocates", bool),
    "hipfftSetWorkArea": setter("area"),
    "hipfftMakePlanMany64": make_plan,
    "hipsolverDnCreateSyevjInfo": lambda mem, info: create(info),
    "hipsolverDnDestroySyevjInfo": lambda mem, info: handles.pop(info),
}
for prefix in "hipblas", "hipfft", "hipsolverDn":
    FUNCTIONS[f"{prefix}Create"] = lambda mem, **out: create(*out.values())
    FUNCTIONS[f"{prefix}Destroy"] = lambda mem, **given: vars(*given.values()).clear()
    FUNCTIONS[f"{prefix}SetStream"] = setter("stream")
for kind in "C2C", "Z2Z", "R2C", "D2Z", "C2R", "Z2D":
    FUNCTIONS[f"hipfftExec{kind}"] = functools.partial(execute, kind)
for letter, dtype in DTYPES.items():
    blas = {"gemm": gemm, "gemmStridedBatched": gemm, "getrfBatched": getrf_batched}
    blas["getrsBatched"] = getrs_batched
    solver = {each.__name__: each for each in (getrf, getrs, potrf, geqrf, gesvd)}
    real = letter in "SD"
    solver["ormqr" if real else "unmqr"], solver["potrfBatched"] = ormqr, potrf_batched
    solver |= dict.fromkeys(
        [f"{'sy' if real else 'he'}ev{end}" for end in ("d", "jBatched")], syevd
    )
    sized = set(solver) - {"getrs", "potrfBatched"}
    solver |= {f"{name}_bufferSize": buffer_size for name in sized}
    for prefix, table in ("hipblas", blas), ("hipsolverDn", solver):
        for name, function in table.items():
            FUNCTIONS[prefix + letter + name] = functools.partial(function, t=dtype)


def callback(module, name):
    """A C function with the declaration that the bindings document."""
    text = re.findall(rf"\w+ {name}\((.*)\)", getattr(module, name).__doc__)[-1].replace(
        "const", ""
    )
    declared = [re.fullmatch(r"\s*(.*?)\s*(\w+)(\[\])?", each).groups() for each in text.split(",")]
    names, types, enums = [each[1].lower() for each in declared], [], []
    for kind, _, brackets in declared:
        found = [getattr(each, kind, None) for each in (hipblas, hipfft, hipsolver, hip)]
        enums.append(next((each for each in found if hasattr(each, "__members__")), None))
        types.append(
            ctypes.c_int if enums[-1] else SCALARS.get(not brackets and kind, ctypes.c_void_p)
        )

    def call(*values):
        given, memory = dict(zip(names, values, strict=True)), Memory()
        try:
            for key, enum in zip(names, enums, strict=True):
                given[key] = enum(given[key]).name.rpartition("_")[2] if enum else given[key]
            if not re.search("Create|Info", name):
                handle = given[names[0]] = handles[values[0]]
                if not re.search("Set|Destroy|Make|_bufferSize", name):
                    runtime.load().call(hip.hipStreamSynchronize, handle.stream)
            if "work" in given:
                assert given.get("lwork", WORK) == WORK
                memory.spoil(given["work"], DTYPES[name.removeprefix("hipsolverDn")[0]], WORK)
            FUNCTIONS[name](memory, **given)
            memory.write_back()
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)


def install(module, folder):
    """Each function of the library jumps to a callback."""
    stem = module.__name__.rpartition(".")[2]
    callbacks = {name: callback(module, name) for name in FUNCTIONS if name.startswith(stem)}
    addresses = {name: ctypes.cast(each, ctypes.c_void_p).value for name, each in callbacks.items()}
    source = "".join(
        f".globl {n}\n{n}: movabs ${at}, %r11\njmp *%r11\n" for n, at in addresses.items()
    )
    path, soname = f"{folder}/{SONAMES[stem]}", SONAMES[stem].rpartition(".")[0]
    options = "-xassembler", "-", "-shared", "-nostdlib", f"-Wl,-soname,{soname},-z,noexecstack"
    subprocess.run(["g++", *options, "-o", path], input=source, text=True, check=True)
    return ctypes.CDLL(path), callbacks


FOLDER = tempfile.TemporaryDirectory()
INSTALLED = [install(module, FOLDER.name) for module in (hipblas, hipfft, hipsolver)]
