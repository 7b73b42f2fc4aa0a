"""A patched kernel. Its spec is loaded by a child process, which answers with data."""

from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError

from fa4opt.core.errors import KernelFailed, RunFailed
from fa4opt.core.records import first_problem
from fa4opt.core.remote import Remote, RemoteError, serve
from fa4opt.kernel import Kernel, answer
from fa4opt.spec import Borrowed, KernelInfo, KernelSpec, load_spec
from fa4opt.workloads import Workload, parse_workload

TIMEOUT = 60

T = TypeVar("T")


@cache
def _form_of(question: str) -> TypeAdapter[Any]:
    """What the spec's method promises to return. `check` may return anything."""
    promised = get_type_hints(getattr(KernelSpec, question))["return"]
    return TypeAdapter(Any if promised is type(None) else promised)


class PatchedKernel(Kernel):
    patched = True

    def __init__(self, folder: Path, host_change: str, arch: str | None = None) -> None:
        super().__init__(folder)
        self.host_change, self._arch = host_change, arch
        self._child = Remote(__name__, {"CUDA_VISIBLE_DEVICES": ""})

    def close(self) -> None:
        self._child.close()

    @cached_property
    def info(self) -> KernelInfo:
        return self._call(TypeAdapter(KernelInfo), "info")

    @cached_property
    def borrowed(self) -> Borrowed:
        return Borrowed()  # the copy holds all of its source

    def _answer(self, question: str, workload: Workload, *given: Any) -> Any:
        request = {"stage": self.stage, "question": question, "shape": workload.key, "given": given}
        return self._call(_form_of(question), "answer", **request)

    def _call(self, form: TypeAdapter[T], method: str, **arguments: Any) -> T:
        arguments |= {"folder": self.folder, "arch": self._arch}
        try:
            return form.validate_python(self._child.call(method, TIMEOUT, **arguments))
        except (RemoteError, RunFailed) as error:
            problem = f"the patched spec failed: {error!s:.600}"
        except ValidationError as error:
            problem = f"the patched spec's answer is wrong: {first_problem(error)}"
        raise KernelFailed("compile_error", problem)


class _SpecHost:
    def info(self, folder: str, arch: str | None) -> KernelInfo:
        return load_spec(Path(folder), arch).info

    def answer(
        self, folder: str, arch: str | None, stage: str, question: str, shape: str, given: list[Any]
    ) -> Any:
        spec = load_spec(Path(folder), arch)
        return answer(spec, stage, question, [parse_workload(shape), *given])


if __name__ == "__main__":
    serve(_SpecHost())
