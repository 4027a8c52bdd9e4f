// Runs a Python script on a cluster, prints its log, and exits with 0 if it succeeds.
//
//   ELASTRAIN_ADDRESS=head:7410 ELASTRAIN_TOKEN=... [ELASTRAIN_CA_FILE=ca.pem] \
//     node dist/examples/run.js train.py [MORE_FILES...]

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { basename } from "node:path";

import { Code, connect, ConnectError, Job_State, upload } from "elastrain";

const { ELASTRAIN_ADDRESS: address, ELASTRAIN_TOKEN: token, ELASTRAIN_CA_FILE: caFile } = process.env;
const paths = process.argv.slice(2);
if (!address || !token || !paths.length) {
  console.error("Set ELASTRAIN_ADDRESS and ELASTRAIN_TOKEN, and name a Python script.");
  process.exit(2);
}

try {
  const connection = connect({ address, token, caFile });
  const files = Object.fromEntries(paths.map((path) => [basename(path), readFileSync(path)]));
  const script = basename(paths[0]);
  const workdirDigest = await upload(connection, files);
  const { name } = await connection.jobs.createJob({
    job: { spec: { displayName: script, argv: ["python", script], workdirDigest, minWorkers: 1, maxWorkers: 4 } },
    requestId: randomUUID(), // a call that is repeated with the same id makes no second job
  });

  for await (const { data } of connection.jobs.readLog({ name, follow: true })) process.stdout.write(data);

  const job = await connection.jobs.getJob({ name });
  console.error(`Job ${job.id}: ${Job_State[job.state]}. ${job.reason}`);
  process.exitCode = job.state === Job_State.SUCCEEDED ? 0 : 1;
} catch (error) {
  if (!(error instanceof ConnectError)) throw error;
  console.error(`${Code[error.code]}: ${error.rawMessage}`);
  process.exitCode = 1;
}
