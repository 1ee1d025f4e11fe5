// Builds the studio's page into the Python package, so that users need no Node.
import { readFileSync } from "node:fs";
import { build } from "esbuild";

const licence = readFileSync("node_modules/preact/LICENSE", "utf8").trim();

await build({
  entryPoints: { studio: "src/main.jsx" },
  outdir: "../nhlora_hf/studio/static",
  bundle: true,
  minify: true,
  format: "esm",
  jsx: "automatic",
  jsxImportSource: "preact",
  banner: { js: `/* Built from frontend/ by \`npm run build\`. It includes Preact:\n\n${licence}\n*/` },
});
