"""Search this GPU's fastest tiles for a model, and store them for `serve`."""

import argparse

from sampler_kernels.formats import EXPERT_FORMATS, format_named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a folder; only its config is read")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--expert-dtype", choices=list(EXPERT_FORMATS), default="auto")
    parser.add_argument(
        "--breadth", type=int, default=24, help="tiles tried per GEMM and batch size"
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from sampler.errors import StartupError
    from sampler.model.checkpoint import Checkpoint
    from sampler.model.gemms import head_gemm, layer_gemms
    from sampler_kernels import tiles

    if args.breadth < 1:
        raise StartupError(f"--breadth must be at least 1, not {args.breadth}")
    spec, dtype = Checkpoint(args.model).spec, getattr(torch, args.dtype)
    expert_format = format_named(args.expert_dtype)
    if obstacle := expert_format.obstacle(spec.hidden_size, spec.expert_size):
        raise StartupError(f"--expert-dtype {obstacle}")
    if not torch.cuda.is_available():
        raise StartupError("tuning times kernels on a GPU, and torch finds none")
    from sampler_kernels.tuning import Problem, tune

    path = tiles.table_paths(tiles.current_gpu())[1]
    try:
        table = tiles.read_table(path)
    except tiles.TableError as error:
        raise StartupError(str(error)) from error
    gemms = layer_gemms(spec, expert_format)
    problems = [Problem(gemm, rows, dtype) for gemm in gemms for rows in tiles.ROW_BUCKETS]
    head_rows = [rows for rows in tiles.ROW_BUCKETS if rows <= 512]
    problems += [Problem(head_gemm(spec), rows, dtype, torch.float32) for rows in head_rows]
    for problem, timings in tune(problems, args.breadth):
        if timings:
            microseconds, tile = timings[0]
            table.setdefault(str(problem.gemm), {})[problem.tokens] = tile
            print(f"{problem.gemm}, {problem.tokens} tokens: {microseconds:.1f} us with {tile}")
    tiles.write_table(path, table)
    print(f"Wrote {path}")
    return 0
