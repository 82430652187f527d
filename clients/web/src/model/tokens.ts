/** Cutting English text into words, exactly as fedpriv/data/tokens.py does. */
import { decodeHTML } from "entities/decode";

export const BREAK = "\n"; // stands between sentences
export const [PADDING, UNKNOWN, SENTENCE_START, FIRST_WORD] = [0, 1, 2, 3];

const SPACE = String.raw`\p{White_Space}\x1c-\x1f`; // what Python takes for white space
const LINK = new RegExp(
  String.raw`(?:https?://|www\.)[^${SPACE}<>]*[^${SPACE}<>.,;:!?)\]"']`,
  "gu",
);
const SENTENCE_END = /[.!?](?![a-z0-9])|[\r\u3002\u0964\u061f\u06d4]/gu;
const WORD = String.raw`[\p{L}\p{N}_](?:[\p{L}\p{N}\p{M}_]|\u200c)*`;
const PLACEHOLDER = String.raw`<[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]+>`;
const TOKEN = new RegExp(`${WORD}(?:'${WORD})*|${PLACEHOLDER}|\\n`, "gu");
const NUMBERED_ENTITY = /&#(?:[0-9]+|[xX][0-9a-fA-F]+);?/g;
// eslint-disable-next-line no-control-regex -- Python drops these when an entity names them
const DROPPED = /[\x01-\x08\x0b\x0e-\x1f\x7f\p{Noncharacter_Code_Point}]/u;

/** Return lower-case words, with BREAK where a sentence or a line ends. */
export function tokenize(text: string): string[] {
  const plain = unescape(text.replaceAll("&amp;", "&"))
    .replace(/[\u2018\u2019\u02bc\u00b4]/g, "'")
    .replace(/\u00ad|\u200d|\ufe0f/g, "")
    .normalize("NFKC");
  const marked = casefold(plain).replace(LINK, "<url>").replace(SENTENCE_END, BREAK);
  return marked.match(TOKEN) ?? [];
}

function unescape(text: string): string {
  const kept = (entity: string) => (DROPPED.test(decodeHTML(entity)) ? "" : entity);
  return decodeHTML(text.replace(NUMBERED_ENTITY, kept));
}

/** Unicode's case folding, which JavaScript lacks. A round trip gives it but for two cases. */
function casefold(text: string): string {
  return text.replace(/\p{Changes_When_Casemapped}/gu, (letter) => {
    if (letter === "ı") return letter;
    const upper = letter.toLowerCase().toUpperCase();
    if (/\p{Script=Cherokee}/u.test(letter)) return upper;
    return Array.from(upper, (part) => part.toLowerCase()).join("");
  });
}

/** The words that the model knows. */
export class Vocabulary {
  private readonly ids: Map<string, number>;

  constructor(readonly words: string[]) {
    this.ids = new Map(words.map((word, place) => [word, FIRST_WORD + place]));
  }

  /** Return each word's id as a target, with the input that comes before it. */
  pairs(tokens: string[]): { inputs: number[]; targets: number[] } {
    const inputs = [];
    const targets = [];
    let before = SENTENCE_START;
    for (const token of tokens) {
      const id = token === BREAK ? SENTENCE_START : (this.ids.get(token) ?? UNKNOWN);
      if (token !== BREAK) {
        inputs.push(before);
        targets.push(id);
      }
      before = id;
    }
    return { inputs, targets };
  }
}
