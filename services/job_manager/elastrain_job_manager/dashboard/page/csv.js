// Hands a table to the browser as a file.

import { element } from "./dom.js";

/** No text in it is one that a spreadsheet would run as a formula. */
export function saveCsv(name, header, rows) {
  function cell(value) {
    if (typeof value !== "string") return String(value ?? "");
    return `"${(/^[=+\-@\t\r]/.test(value) ? `'${value}` : value).replaceAll('"', '""')}"`;
  }
  const text = [header, ...rows].map((row) => `${row.map(cell).join(",")}\n`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
