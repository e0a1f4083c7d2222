"""The `hostadam` command."""

import argparse
import sys

from hostadam._cli import convert, doctor, plan, run


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="hostadam")
    commands = parser.add_subparsers(required=True)
    for name, module in {"run": run, "plan": plan, "doctor": doctor, "convert": convert}.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.set_defaults(main=module.main, parser=command)
        module.add_arguments(command)
    words = sys.argv[1:] if argv is None else argv
    if words[:1] == ["run"]:
        words = ["run", *run.with_every_value(words[1:])]
    args = parser.parse_args(words)
    try:
        args.main(args)
    except ValueError as error:
        args.parser.error(str(error))


if __name__ == "__main__":
    main()
