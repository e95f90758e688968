// Delimited text: written like volumes.tsv, and read in the forms that spreadsheet programs save.
const MISSING = "n/a";
const ENCODINGS_BY_BOM = { "255,254": "utf-16le", "254,255": "utf-16be" };

// The apostrophe stops a spreadsheet from evaluating text as a formula.
function formatField(text) {
  const escaped = (text || MISSING).replace(/^\s*[=+\-@]/, "'$&");
  return /["\t\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

export function formatTable(rows) {
  return rows.map((row) => `${row.map(formatField).join("\t")}\n`).join("");
}

export function decodeText(bytes) {
  try {
    return new TextDecoder(ENCODINGS_BY_BOM[bytes.slice(0, 2).join()] ?? "utf-8", { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}

// Return rows of fields, with n/a as "". A quoted field may contain delimiters and line breaks.
export function parseTable(text) {
  const [header] = text.split("\n", 1);
  const delimiter = [..."\t;,"].find((candidate) => header.includes(candidate)) ?? "\t";
  const pattern = new RegExp(`(?:"([^"]*(?:""[^"]*)*)"|([^${delimiter}\\r\\n]*))(${delimiter}|\\r\\n?|\\n|$)`, "gy");
  const rows = [[]];
  for (const [, quoted, unquoted, terminator] of text.matchAll(pattern)) {
    const field = (quoted?.replaceAll('""', '"').replace(/\r\n?/g, "\n") ?? unquoted).replace(/^'(?=\s*[=+\-@])/, "");
    rows.at(-1).push(field === MISSING ? "" : field);
    if (terminator !== delimiter) rows.push([]);
  }
  return rows;
}
