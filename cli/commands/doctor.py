"""mlx-triple doctor"""

import dataclasses

import typer

from ..common import JsonFlag, console, emit_json, print_table


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(json: JsonFlag = False) -> None:
    """Show the device and versions, and check and time each kernel. Exits with 1 if a kernel fails."""
    from mlx_triple.measuring.doctor import examine

    with console.status("Checking the kernels"):
        report = examine()
    if json:
        emit_json(dataclasses.asdict(report))
    else:
        facts = {"device": report.device, "backend": report.backend, "BLAS": report.blas, **report.versions}
        print(*(f"{name:12}{value}" for name, value in facts.items()), sep="\n", end="\n\n")
        print_table(
            ["kernel", "status", "error", "bf16 error", "kernel ms", "plain ms", "speed-up"],
            [
                [
                    *(k.name, k.status, _shown(k.error, "{:.0e}"), _shown(k.bfloat16_error, "{:.0e}")),
                    *(_shown(k.kernel_ms, "{:.2f}"), f"{k.plain_ms:.2f}", _shown(k.speedup, "{:.1f}x")),
                ]
                for k in report.kernels
            ],
        )
        print("\nTimes are of one forward and backward pass:")
        for k in report.kernels:
            print(f"  {k.name}: {k.workload}")
    for line in report.advice:
        console.print(line)
    if any(k.problem for k in report.kernels):
        raise typer.Exit(1)


def _shown(value: float | None, style: str) -> str:
    return "-" if value is None else style.format(value)
