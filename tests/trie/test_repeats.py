import numpy as np
import pytest

from mlx_triple.trie.corpus_trie import CorpusTrie


@pytest.mark.parametrize("seed", range(8))
def test_the_first_is_the_longest_repeat_within_documents(seed):
    random = np.random.default_rng(seed)
    documents = [random.integers(0, 2, random.integers(5, 60)) for _ in range(6)]
    documents += documents[:2] * (seed % 2)
    spans = [tuple(ids[a:b]) for ids in documents for b in range(len(ids) + 1) for a in range(b - 7)]
    repeated = {
        span
        for span, count in zip(*np.unique([str(s) for s in spans], return_counts=True), strict=True)
        if count > 1
    }
    trie = CorpusTrie(documents, 4)
    found = [tuple(trie.ids[trie.text[span]].astype(np.int64)) for span in trie.passages]
    assert all(str(passage) in repeated for passage in found)
    assert len(found[0]) == max(len(span) for span in spans if str(span) in repeated)


def test_the_command_names_files_and_lines(cli, tmp_path):
    passage = "[red]Señor Quixote rode out at dawn,\nwith a borrowed lance."
    (tmp_path / "a.txt").write_text(f"One.\nTwo.\n<{passage}>")
    (tmp_path / "b.txt").write_bytes(f"({passage})\nEnd.".replace("\n", "\r\n").encode())
    (repeat,) = cli("trie", "stats", "--data", tmp_path, "--json").json["repeats"]
    assert (repeat["text"], repeat["tokens"]) == (passage, len(passage.encode()))
    assert [(place["file"][-5:], place["line"]) for place in repeat["places"]] == [("a.txt", 3), ("b.txt", 1)]
    assert "[red]Señor" in cli("trie", "stats", "--data", tmp_path).out
