"""Stands in for hipBLAS, hipFFT and hipSOLVER, behind AMD's real bindings. Importing installs it.

Each function gets its arguments under the names in AMD's declaration, so one that is out of place
gives a wrong result. SciPy's LAPACK does the work, on the rig's memory.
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


def strided(address, dtype, shape, steps):
    """The simulated device's memory is the host's."""
    itemsize, span = np.dtype(dtype).itemsize, 1 + np.dot(np.subtract(shape, 1), steps)
    data = (ctypes.c_char * int(span * itemsize)).from_address(address)
    return np.ndarray(shape, dtype, data, strides=[step * itemsize for step in steps])


def vector(address, dtype, n):
    return strided(address, dtype, (n,), (1,))


def matrix(address, dtype, rows, columns, leading):
    assert leading >= rows
    return strided(address, dtype, (rows, columns), (1, leading))


def table(address, count):
    return vector(address, "u8", count).tolist()


def spoil(address, dtype, n):
    assert address % 256 == 0
    vector(address, dtype, n).view("u1")[:] = 0xEE


def create(out):
    ctypes.c_void_p.from_address(out).value = number = next(numbers)
    handles[number] = SimpleNamespace(workspace=(None, 0))


def gemm(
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
        return strided(address, t, (batchcount, rows, columns), (stride, *steps))

    scalar = np.result_type(t, "f") if np.dtype(t).kind != "V" else np.dtype("f")
    factors = [np.frombuffer(ctypes.string_at(at, scalar.itemsize), scalar) for at in (alpha, beta)]
    assert factors == [1, 0]
    if handle.workspace[1]:
        spoil(sum(handle.workspace) - 256, "u1", 256)
    a, b = read(ap, transa, m, k, lda, stridea), read(bp, transb, k, n, ldb, strideb)
    strided(cp, t, (batchcount, m, n), (stridec, 1, ldc))[:] = a.astype(scalar) @ b.astype(scalar)


def gemm_ex(a, atype, b, btype, c, ctype, computetype, algo, **rest):
    assert (btype, ctype, computetype, algo) == (atype, atype, "32F", "DEFAULT")
    dtype = np.float16 if atype == "16F" else importlib.import_module("ml_dtypes").bfloat16
    gemm(dtype, ap=a, bp=b, cp=c, **rest)


def make_plan(plan, rank, n, type, worksize, **layout):
    def read(address):
        return list((ctypes.c_longlong * rank).from_address(address))

    assert plan.allocates is False
    vars(plan).update(layout, n=read(n), type=type, area=None)
    plan.inembed, plan.onembed = read(plan.inembed), read(plan.onembed)
    ctypes.c_size_t.from_address(worksize).value = WORK


def execute(kind, plan, idata, odata, direction=None):
    def view(address, letter, embed, stride, distance):
        shape = [
            *plan.n[:-1],
            plan.n[-1] // 2 + 1 if letter in "CZ" and not direction else plan.n[-1],
        ]
        steps = [stride * int(np.prod(embed[axis + 1 :])) for axis in range(len(shape))]
        assert address % np.dtype("D" if "Z" in kind else "F").itemsize == 0
        dtype = (DTYPES | {"R": "f"})[letter]
        return strided(address, dtype, (plan.batch, *shape), (distance, *steps))

    assert kind == plan.type
    spoil(plan.area, "u1", WORK)
    x = view(idata, kind[0], plan.inembed, plan.istride, plan.idist)
    out = view(odata, kind[2], plan.onembed, plan.ostride, plan.odist)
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


def getrf(t, handle, m, n, a, lda, work, devipiv, devinfo):
    x = matrix(a, t, m, n, lda)
    x[:], pivots, vector(devinfo, "i", 1)[0] = routine("getrf", t)(x)
    vector(devipiv, "i", n)[:] = pivots + 1


def getrs(t, handle, trans, n, nrhs, a, lda, devipiv, b, ldb, devinfo):
    assert trans == "N"
    x, pivots = matrix(b, t, n, nrhs, ldb), vector(devipiv, "i", n) - 1
    x[:] = routine("getrs", t)(matrix(a, t, n, n, lda), pivots, x)[0]
    vector(devinfo, "i", 1 if devinfo else 0)[:] = 0


def getrf_batched(t, handle, n, a, lda, ipiv, info, batchcount):
    for at, each in enumerate(table(a, batchcount)):
        getrf(t, handle, n, n, each, lda, None, ipiv + 4 * n * at, info + 4 * at)


def getrs_batched(t, handle, a, ipiv, b, info, batchcount, **rest):
    ctypes.c_int.from_address(info).value = 0
    for at, pair in enumerate(zip(table(a, batchcount), table(b, batchcount), strict=True)):
        pivots = ipiv + 4 * rest["n"] * at
        getrs(t, handle, a=pair[0], devipiv=pivots, b=pair[1], devinfo=0, **rest)


def potrf(t, handle, uplo, n, a, lda, devinfo, work=None, lwork=None):
    x = matrix(a, t, n, n, lda)
    x[:], vector(devinfo, "i", 1)[0] = routine("potrf", t)(x, uplo == "LOWER", False)


def potrf_batched(t, a, devinfo, batch_count, **rest):
    for at, each in enumerate(table(a, batch_count)):
        potrf(t, a=each, devinfo=devinfo + 4 * at, **rest)


def geqrf(t, handle, m, n, a, lda, tau, work, lwork, devinfo):
    x = matrix(a, t, m, n, lda)
    x[:], vector(tau, t, min(m, n))[:], _, vector(devinfo, "i", 1)[0] = routine("geqrf", t)(x)


def ormqr(t, handle, side, trans, m, n, k, a, lda, tau, c, ldc, work, lwork, devinfo):
    x, given = matrix(c, t, m, n, ldc), (matrix(a, t, m, k, lda), vector(tau, t, k))
    x[:], _, vector(devinfo, "i", 1)[0] = routine("ormqr", t)(side[0], trans, *given, x, n)


def syevd(t, handle, jobz, uplo, n, a, lda, w, work, lwork, devinfo, params=0, batch_count=1):
    x = strided(a, t, (batch_count, n, n), (n * lda, 1, lda))
    values, vectors = np.linalg.eigh(x, uplo[0])
    vector(w, t.lower(), values.size)[:], x[:] = values.ravel(), vectors * (jobz == "VECTOR")
    vector(devinfo, "i", batch_count)[:] = 0


def gesvd(t, handle, jobu, jobv, m, n, a, lda, s, u, ldu, v, ldv, work, lwork, rwork, devinfo):
    assert m >= n
    assert jobu == jobv
    left, vector(s, t.lower(), n)[:], right = np.linalg.svd(matrix(a, t, m, n, lda), jobu == b"A")
    if jobu != b"N":
        matrix(u, t, *left.shape, ldu)[:], matrix(v, t, n, n, ldv)[:] = left, right
    spoil(rwork, t.lower(), n)
    vector(devinfo, "i", 1)[0] = 0


def buffer_size(t, lwork, **rest):
    ctypes.c_int.from_address(lwork).value = WORK


def setter(field, convert=lambda value: value):
    return lambda **given: setattr(given.pop(next(iter(given))), field, convert(*given.values()))


FUNCTIONS = {
    "hipblasSetAtomicsMode": setter("atomics"),
    "hipblasSetWorkspace": setter("workspace", lambda *both: both),
    "hipblasGemmStridedBatchedEx": gemm_ex,
    "hipfftSetAutoAllocation": setter("allocates", bool),
    "hipfftSetWorkArea": setter("area"),
    "hipfftMakePlanMany64": make_plan,
    "hipsolverDnCreateSyevjInfo": lambda **out: create(*out.values()),
    "hipsolverDnDestroySyevjInfo": lambda info: vars(handles[info]).clear(),
}
for prefix in "hipblas", "hipfft", "hipsolverDn":
    FUNCTIONS[f"{prefix}Create"] = lambda **out: create(*out.values())
    FUNCTIONS[f"{prefix}Destroy"] = lambda **given: vars(*given.values()).clear()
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
    for prefix, functions in ("hipblas", blas), ("hipsolverDn", solver):
        for name, function in functions.items():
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
        given = dict(zip(names, values, strict=True))
        try:
            for key, enum in zip(names, enums, strict=True):
                given[key] = enum(given[key]).name.rpartition("_")[2] if enum else given[key]
            if not re.search("Create|Info", name):
                handle = given[names[0]] = handles[values[0]]
                if not re.search("Set|Destroy|Make|_bufferSize", name):
                    runtime.load().call(hip.hipStreamSynchronize, handle.stream)
            if "work" in given:
                assert given.get("lwork", WORK) == WORK
                spoil(given["work"], DTYPES[name.removeprefix("hipsolverDn")[0]], WORK)
            FUNCTIONS[name](**given)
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
