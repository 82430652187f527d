/** The parts that fedpriv's tests compare with their Python twins. */
export { hasTag } from "./device/notice";
export { admit, refusalOf } from "./device/policy";
export { suggest } from "./model/suggest";
export { tokenize } from "./model/tokens";
export { trainUpdate } from "./model/training";
