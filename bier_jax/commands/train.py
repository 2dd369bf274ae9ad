"""Train a model and score it on unseen classes. Started again, a run continues."""

import shlex
from argparse import ArgumentParser, Namespace

from bier_jax.commands import cluster, options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--workdir", metavar="DIR", help="the run folder; runs/CONFIG by default")
    options.add_json(parser)
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="join a TPU pod or Slurm job")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or give the first process's")
    hosts.add_argument("--processes", type=int, metavar="N", help="how many there are")
    hosts.add_argument("--process-id", type=int, metavar="I", help="and which this is, from 0")


def run(args: Namespace) -> None:
    place = (args.coordinator, args.processes, args.process_id)
    if args.distributed or place != (None, None, None):
        cluster.join(*place)
    config = options.config_of(args)
    from bier_jax import api, mesh
    from bier_jax.config import reads_vectors

    workdir = options.workdir_of(args)
    results = api.train(config, workdir)
    if mesh.host_share()[0] == 0:
        output.print_results(results, args.json)
        if "verdict" in results:
            model = shlex.quote(f"--model={workdir}")
            making = "index {} --gallery=gallery.db"
            if reads_vectors(config.data.root):
                making = "embed {} --out=gallery.npz"
            output.tell(
                f"Next, open {workdir}/report.html, and make a gallery to search:",
                f"  bier {making.format(model)} {shlex.quote(config.data.root)}",
            )
