/** The device's key, and the three headers with which Flower's nodes sign a request. */
import { concat, toBase64, utf8, type Bytes } from "../bytes";

export const ALGORITHM = { name: "ECDSA", namedCurve: "P-384" };

/** Make a key. Unless it is `exportable`, not even this page can read its private half. */
export const newKey = (exportable: boolean): Promise<CryptoKeyPair> =>
  crypto.subtle.generateKey(ALGORITHM, exportable, ["sign", "verify"]);

/** Return the bytes by which the server knows this device. */
export async function publicPem({ publicKey }: CryptoKeyPair): Promise<Bytes> {
  const body = toBase64(new Uint8Array(await crypto.subtle.exportKey("spki", publicKey)));
  const lines = ["-----BEGIN PUBLIC KEY-----", ...(body.match(/.{1,64}/g) ?? [])];
  return utf8([...lines, "-----END PUBLIC KEY-----\n"].join("\n"));
}

export async function signedHeaders(key: CryptoKeyPair, now: number) {
  const timestamp = new Date(1000 * now).toISOString();
  const signing = { name: "ECDSA", hash: "SHA-256" };
  const signature = await crypto.subtle.sign(signing, key.privateKey, utf8(timestamp));
  return {
    "flwr-public-key": toBase64(await publicPem(key)),
    "flwr-timestamp": timestamp,
    "flwr-signature": toBase64(toDer(new Uint8Array(signature))),
  };
}

/** WebCrypto gives r and s side by side, and the server wants a DER sequence of two integers. */
function toDer(signature: Bytes): Bytes {
  const half = signature.length / 2;
  const integers = [signature.subarray(0, half), signature.subarray(half)].map((padded) => {
    const digits = padded.subarray(padded.findIndex((byte) => byte > 0));
    const positive = digits[0] < 0x80 ? digits : concat([0], digits);
    return concat([0x02, positive.length], positive);
  });
  const body = concat(...integers);
  return concat([0x30, body.length], body);
}
