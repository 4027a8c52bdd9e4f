import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";

import { create, toBinary } from "@bufbuild/protobuf";
import { type Client, createClient, type Interceptor, type Transport } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { BlobService, ClusterService, FolderSchema, HistoryService, JobService } from "./gen/index.js";

export { Code, ConnectError } from "@connectrpc/connect";
export * from "./gen/index.js";

const CHUNK_BYTES = 1024 * 1024;

export interface Login {
  /** The job manager's HOST:PORT. */
  address: string;
  token: string;
  /** Turns TLS on, and trusts only the certificate authority in this PEM file. */
  caFile?: string;
  /** Turns TLS on, and trusts the usual authorities. */
  tls?: boolean;
}

export interface Connection {
  jobs: Client<typeof JobService>;
  cluster: Client<typeof ClusterService>;
  history: Client<typeof HistoryService>;
  blobs: Client<typeof BlobService>;
  /** For any other service, with `createClient`. */
  transport: Transport;
}

/** A failed call throws a `ConnectError`, whose `code` is gRPC's. */
export function connect({ address, token, caFile, tls }: Login): Connection {
  const authorize: Interceptor = (next) => (request) => {
    request.header.set("authorization", `Bearer ${token}`);
    return next(request);
  };
  const transport = createGrpcTransport({
    baseUrl: `${caFile || tls ? "https" : "http"}://${address}`,
    nodeOptions: caFile ? { ca: readFileSync(caFile) } : {},
    interceptors: [authorize],
  });
  return {
    jobs: createClient(JobService, transport),
    cluster: createClient(ClusterService, transport),
    history: createClient(HistoryService, transport),
    blobs: createClient(BlobService, transport),
    transport,
  };
}

/** Sends those of the files that the cluster lacks, and returns the `workdirDigest` for a job's spec. */
export async function upload({ blobs }: Connection, files: Record<string, Uint8Array>): Promise<string> {
  const parent = "users/me";
  const contents = new Map<string, Uint8Array>();
  function add(content: Uint8Array): string {
    const digest = createHash("sha256").update(content).digest("hex");
    contents.set(digest, content);
    return digest;
  }

  const entries = Object.entries(files).map(([path, content]) => ({
    path,
    digest: add(content),
    sizeBytes: BigInt(content.length),
  }));
  const folderDigest = add(toBinary(FolderSchema, create(FolderSchema, { entries })));
  const missing = await blobs.findMissingBlobs({ parent, digests: [...contents.keys()] });

  async function* chunks() {
    for (const digest of missing.digests) {
      const content = contents.get(digest)!;
      for (let start = 0, last = false; !last; start += CHUNK_BYTES) {
        last = start + CHUNK_BYTES >= content.length;
        yield { parent, chunk: { digest, data: content.subarray(start, start + CHUNK_BYTES), last } };
      }
    }
  }
  if (missing.digests.length) await blobs.writeBlobs(chunks());
  return folderDigest;
}
