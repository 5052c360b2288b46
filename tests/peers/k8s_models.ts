// Checks custom resources against their schemas: k8s_models.ts FILE, where FILE holds a JSON list.
// Prints each fault, and exits 1 if there is one. A kind without a schema is a fault.

import { readFileSync } from "node:fs";

interface Resource {
  apiVersion: string;
  kind: string;
}

type Model = new (resource: Resource) => { validate(): void };

const resources: Resource[] = JSON.parse(readFileSync(process.argv[2] ?? "", "utf8"));
for (const resource of resources) {
  const { apiVersion, kind } = resource;
  const models = apiVersion.includes(".istio.io/") ? "istio" : "prometheus-operator";
  try {
    const module = await import(`@kubernetes-models/${models}/${apiVersion}/${kind}`);
    const model: Model = module[kind];
    new model(resource).validate();
  } catch (error) {
    console.error(`${kind}: ${error}`);
    process.exitCode = 1;
  }
}
