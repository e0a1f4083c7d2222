"""The subcommands of `hostadam`. Each module has `add_arguments` and `main`."""
