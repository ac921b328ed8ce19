from kerbsight.cli.main import app

app(prog_name="kerbsight")
