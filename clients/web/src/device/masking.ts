/** From a clipped update to a masked upload. fedpriv/privacy/secure_aggregation is its twin. */
import { Aes256Gcm, CipherSuite, DhkemP256HkdfSha256, HkdfSha256 } from "@hpke/core";
import { concat, fromHex, randomBytes, sha256, utf8, type Bytes } from "../bytes";

/** What a device needs of a mechanism's description. The helper checks the rest. */
export interface Description {
  digest: string;
  length: number;
  scale: number;
  noiseMultiplier: number;
  steps: number;
  minSeparation: number;
  maxParticipations: number;
}

export interface Upload {
  update: Bytes; // masked, for the server
  seed: Bytes; // sealed and signed, which the server forwards to the helper
}

const LABEL = utf8("fedpriv mechanism 1\0");
const [INFO_LABEL, SIGNATURE_LABEL] = [utf8("fedpriv seed 1\0\0"), utf8("fedpriv upload 1")];
const [MOST_COORDINATES, LARGEST_SCALE] = [2 ** 25, 2 ** 30];

/** Hash a description, and take its constants from those same bytes. */
export async function readMechanism(bytes: Bytes): Promise<Description> {
  const fields = new DataView(bytes.buffer, bytes.byteOffset + LABEL.length);
  const whole = (place: number) => Number(fields.getBigUint64(8 * place, true));
  const [length, scale] = [whole(0), whole(1)];
  const isKnown = LABEL.every((byte, place) => byte === bytes[place]);
  if (!isKnown || length < 1 || length > MOST_COORDINATES || scale < 1 || scale > LARGEST_SCALE) {
    throw new Error("The server's mechanism is none that this client knows.");
  }
  return {
    digest: await sha256(bytes),
    length,
    scale,
    noiseMultiplier: fields.getFloat64(16, true),
    steps: whole(3),
    minSeparation: whole(4),
    maxParticipations: whole(5),
  };
}

/** Return the upload of zeros, with a fresh seed. */
export async function maskedZeros(
  description: Description,
  step: number,
  helperKey: string,
  device: CryptoKeyPair,
): Promise<Upload> {
  const seed = randomBytes(32);
  const update = new Uint8Array(await maskOf(seed, description.length));
  return { update, seed: await seal(seed, description, step, helperKey, device) };
}

/** Add a vector that is given in clip norms to a mask, in place. */
export function addToMask(mask: Bytes, vector: Float64Array, scale: number): Bytes {
  const words = new DataView(mask.buffer, mask.byteOffset);
  toIntegers(vector, mask.length / 4, scale).forEach((value, place) => {
    words.setUint32(4 * place, words.getUint32(4 * place, true) + value, true); // which wraps
  });
  return mask;
}

/** Scale, truncate towards zero, and check the norm in integers. Any failure gives zeros. */
export function toIntegers(vector: Float64Array, length: number, scale: number): Int32Array {
  const whole = new Int32Array(length);
  if (vector.length !== length || !vector.every((value) => Math.abs(value) <= 1)) return whole;
  // With x = 2^13 h + l, these three sums are exact unless the first alone is far too large.
  let [hh, hl, ll] = [0, 0, 0];
  vector.forEach((value, place) => {
    const size = Math.abs((whole[place] = Math.trunc(value * scale)));
    const [high, low] = [size >>> 13, size & 0x1fff];
    hh += high * high;
    hl += high * low;
    ll += low * low;
  });
  const squares = (BigInt(hh) << 26n) + (BigInt(hl) << 14n) + BigInt(ll);
  return squares <= BigInt(scale) ** 2n ? whole : whole.fill(0);
}

/** Return the seed's AES-256-CTR stream, from a zero counter. */
async function maskOf(seed: Bytes, length: number): Promise<ArrayBuffer> {
  const key = await crypto.subtle.importKey("raw", seed, "AES-CTR", false, ["encrypt"]);
  const mode = { name: "AES-CTR", counter: new Uint8Array(16), length: 64 };
  return crypto.subtle.encrypt(mode, key, new Uint8Array(4 * length));
}

/** Encrypt the seed to the helper for this one step, mechanism and device, and sign that. */
async function seal(
  seed: Bytes,
  { digest }: Description,
  step: number,
  helperKey: string,
  device: CryptoKeyPair,
): Promise<Bytes> {
  const stepBytes = new Uint8Array(8);
  new DataView(stepBytes.buffer).setBigUint64(0, BigInt(step), true);
  const ownKey = new Uint8Array(await crypto.subtle.exportKey("raw", device.publicKey));
  const info = concat(INFO_LABEL, fromHex(digest), stepBytes, ownKey);

  const parts = { kem: new DhkemP256HkdfSha256(), kdf: new HkdfSha256(), aead: new Aes256Gcm() };
  const suite = new CipherSuite(parts);
  const recipientPublicKey = await suite.kem.deserializePublicKey(fromHex(helperKey).buffer);
  const { enc, ct } = await suite.seal({ recipientPublicKey, info: info.buffer }, seed.buffer);
  const ciphertext = concat(new Uint8Array(enc), new Uint8Array(ct));

  const signed = concat(SIGNATURE_LABEL, info, ciphertext);
  const signing = { name: "ECDSA", hash: "SHA-256" };
  const signature = await crypto.subtle.sign(signing, device.privateKey, signed);
  return concat(ciphertext, new Uint8Array(signature));
}
