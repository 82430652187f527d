"""Where a run's words came from, and under what licence they may be passed on."""

from fedpriv.data.word_lists import load_words, public_vocabulary
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.text.word_pairs import has_private_vocabulary

_WORDFREQ = (
    "vocabulary.txt is an excerpt of the word lists of wordfreq, by Robyn Speer "
    "(https://github.com/rspeer/wordfreq): its most frequent single words, without their "
    "frequencies. The lists, and so this excerpt, are under the Creative Commons "
    "Attribution-ShareAlike 4.0 licence (https://creativecommons.org/licenses/by-sa/4.0/). "
    "wordfreq draws on Google Books Ngrams, Wikipedia, OpenSubtitles, the freely available SUBTLEX "
    "lists of Marc Brysbaert and colleagues, and other sources that its documentation credits. "
    "Keep this notice with the words."
)
_PRIVATE = (
    "vocabulary.txt was found in the training users' text, at a cost that the run's ε includes. "
    "The terms of those data apply to it."
)
_OWN = (
    "vocabulary.txt came from a file that was given to the run. fedpriv does not know its licence; "
    "add the notice that its source requires."
)


def vocabulary_notice(folder: RunFolder) -> str:
    """Return the notice for a run's words. They may have come through any number of other runs."""
    if has_private_vocabulary(folder.existing_ledger()):
        return _PRIVATE
    settings = folder.started_manifest().run_settings
    if settings.text.vocabulary == "public" and settings.start.init is None:
        return _WORDFREQ
    words = load_words(folder.vocabulary, settings.text.language).words
    public = public_vocabulary(len(words), settings.text.language).words
    return _WORDFREQ if set(words) == set(public) else _OWN
