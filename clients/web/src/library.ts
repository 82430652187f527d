/** The parts that fedpriv's tests compare with their Python twins. */
export { answer } from "./device/answer";
export { newKey } from "./device/identity";
export { addToMask, maskedZeros, readMechanism, toIntegers } from "./device/masking";
export { newState } from "./device/state";
export { masked } from "./device/work";
export { describeHelper } from "./node/helper_card";
export { hasTag } from "./device/notice";
export { admit, refusalOf } from "./device/policy";
export { suggest } from "./model/suggest";
export { tokenize } from "./model/tokens";
export { trainUpdate } from "./model/training";
