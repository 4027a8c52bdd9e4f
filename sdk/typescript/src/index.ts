import { createHash, X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";

import { create, toBinary } from "@bufbuild/protobuf";
import { type Client, createClient, type Interceptor, type Transport } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { BlobService, ClusterService, FolderSchema, HistoryService, JobService } from "./gen/index.js";

export { Code, ConnectError } from "@connectrpc/connect";
export * from "./gen/index.js";

const CHUNK_BYTES = 1024 * 1024;
const SERVER_NAME = "elastrain"; // in every job manager's certificate, whatever its address
const AUTHORITY_MARK = /~(?=MI)/; // "MI" is how any certificate begins in base64

export interface Login {
  /** The job manager's HOST:PORT. */
  address: string;
  /** On a cluster with TLS it is SECRET~AUTHORITY, which turns TLS on and trusts only that authority. */
  token: string;
  /** Does the same with the authority in a PEM file, for a token that carries none. */
  caFile?: string;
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
export function connect({ address, token, caFile }: Login): Connection {
  const [secret, authority] = token.trim().split(AUTHORITY_MARK);
  const ca = authority
    ? new X509Certificate(Buffer.from(authority, "base64url")).toString()
    : caFile && readFileSync(caFile);
  const authorize: Interceptor = (next) => (request) => {
    request.header.set("authorization", `Bearer ${secret}`);
    return next(request);
  };
  const transport = createGrpcTransport({
    baseUrl: `${ca ? "https" : "http"}://${address}`,
    nodeOptions: ca ? { ca, servername: SERVER_NAME } : {},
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
