import subprocess
import sys
from pathlib import Path

from logitline.api.routes import ROUTES


def test_the_document_has_every_route_with_its_fields(api):
    document = api.ok("/openapi.json")
    assert set(document["paths"]) == {route.path.replace(":.+", "") for route in ROUTES}
    # Two structs of one name would both be called after their modules.
    assert [name for name in document["components"]["schemas"] if "." in name] == []
    completion = document["components"]["schemas"]["CompletionBody"]
    top_p, _absent = completion["properties"]["top_p"]["anyOf"]
    assert (completion["required"], top_p["maximum"]) == (["prompt"], 1)
    in_query = {each["name"]: each["schema"] for each in document["paths"]["/pause"]["post"]["parameters"]}
    assert in_query["clear_cache"] == {"type": "boolean", "default": True}
    assert "$ref" not in str(in_query)


def test_schemathesis_finds_no_5xx_and_no_reply_outside_its_schema(api, tmp_path):
    # A pause would hold the requests that follow it, and new weights would change what other tests expect.
    # Schemathesis discards most of the texts that it draws for a path, and would call that unhealthy.
    options = f"""run {api.url}/openapi.json --seed 1 --max-examples 15 --phases fuzzing --no-color
        --checks not_a_server_error,response_schema_conformance,content_type_conformance
        --suppress-health-check filter_too_much
        --exclude-path-regex pause|_weight|lora_adapter|broadcaster"""
    command = [Path(sys.executable).with_name("schemathesis"), *options.split()]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
