from logitline_worker.cli import app

app(prog_name="logitline worker")
