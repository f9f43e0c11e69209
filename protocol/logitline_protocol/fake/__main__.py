import typer

from logitline_protocol.fake.cli import fake_engine

if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(fake_engine)
    app()
