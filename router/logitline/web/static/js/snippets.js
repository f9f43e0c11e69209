// A request as a program. The key is read from the environment, so copied code never holds it. No DOM here.

export function curl(url, body, needsKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = [`curl -sS ${quoted(url)}`, "-H 'Content-Type: application/json'"];
  if (needsKey) lines.push('-H "Authorization: Bearer $LOGITLINE_API_KEY"');
  return [...lines, `-d ${quoted(object(body, JSON.stringify))}`].join(" \\\n  ");
}

export function python(url, body, needsKey) {
  return [
    needsKey ? "import json, os, urllib.request" : "import json, urllib.request",
    "",
    `body = ${object(body, literal)}`,
    `request = urllib.request.Request(${literal(url)}, json.dumps(body).encode())`,
    'request.add_header("Content-Type", "application/json")',
    ...(needsKey ? ['request.add_header("Authorization", "Bearer " + os.environ["LOGITLINE_API_KEY"])'] : []),
    "with urllib.request.urlopen(request) as response:",
    "    print(json.dumps(json.load(response), indent=2))",
  ].join("\n");
}

const entries = (value, write) => Object.entries(value).map(([key, item]) => `${JSON.stringify(key)}: ${write(item)}`);

const object = (body, write) => `{\n    ${entries(body, write).join(",\n    ")}\n}`;

/** Python reads JSON's strings and numbers as they are. */
function literal(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value === "object") return `{${entries(value, literal).join(", ")}}`;
  return JSON.stringify(value);
}
