"""The real Hub client, against a stand-in on loopback."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from mlx_triple.data import downloads
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import prepare_corpus
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.errors import UserError
from tests.data.support import BYTES, documents_of, json_lines, read_documents, write

COMMIT = "b08601e04326c79dfdd32d625aee71d232d685c3"
WIKITEXT = f"/datasets/Salesforce/wikitext/resolve/{COMMIT}/wikitext-2-raw-v1/{{}}-00000-of-00001.parquet"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The stand-in's files, by path."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files.get(self.path.partition("?")[0])
            self.send_response(404 if content is None else 200)
            if content is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path.partition("?")[0], b""))

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("MLX_TRIPLE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(downloads, "MINIMIND_URL", f"{url}/model")
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield files
        server.shutdown()


def parquet(lines):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": lines}), file)
    return file.getvalue()


def test_wikitext_becomes_the_raw_text_with_its_own_validation_split(served):
    served[WIKITEXT.format("train")] = parquet(["", " = Title = \n", "", " Body . \n"])
    served[WIKITEXT.format("validation")] = parquet([" Held out . \n"])
    for _ in range(2):
        corpus = prepare_corpus(DataConfig(["wikitext-2"]).resolved(), BYTES, 8)
        assert documents_of(corpus.train) == [" \n = Title = \n \n Body . \n"]
        assert documents_of(corpus.val) == [" Held out . \n"]
        served.clear()  # the second start needs no server


def test_the_minimind_corpus(served, tmp_path, monkeypatch):
    rows = json_lines([{"text": "你好"}, {"text": "hello"}])
    served["/datasets/jingyaogong/minimind_dataset/resolve/main/pretrain_t2t_mini.jsonl"] = rows.encode()
    monkeypatch.chdir(tmp_path)
    saved = DataConfig(["minimind"]).resolved()
    assert read_documents("minimind") == ["你好", "hello"]
    write(tmp_path / "minimind" / "a.txt", "local")
    assert read_documents("minimind") == ["local"]
    assert read_documents(*saved.resolved().data) == ["你好", "hello"]


def test_minimind_sft(served):
    row = {"conversations": [{"role": "user", "content": "你好"}, {"role": "assistant", "content": "好"}]}
    served["/datasets/jingyaogong/minimind_dataset/resolve/main/sft_t2t_mini.jsonl"] = json_lines(
        [row]
    ).encode()
    assert read_documents("minimind-sft") == ["user:\n你好\nassistant:\n好"]


def publish(served, files, revision="main", size=9):
    listing = [{"type": "file", "path": name, "size": size, "oid": "0"} for name in files]
    served[f"/api/datasets/ann/tales/tree/{revision}"] = json.dumps(listing).encode()
    served |= {f"/datasets/ann/tales/resolve/{revision}/{name}": data for name, data in files.items() if data}


def test_any_hub_data_set_gives_its_splits_and_fetches_nothing_else(served):
    unfetched = dict.fromkeys(
        ["README.md", "notes.txt", "tales.py", "dataset_infos.json", "data/test-0.parquet"]
    )
    train = {f"data/train-{n}-of-2.parquet": parquet([f"tale {n}"]) for n in (1, 0)}
    publish(served, {**train, "data/dev.csv": b"text\nheld out\n", **unfetched})
    for _ in range(2):
        config = DataConfig(["hub:ann/tales"]).resolved()
        assert read_documents(*config.data) == ["tale 0", "tale 1"]
        assert read_documents(*config.data, split="valid") == ["held out"]
        served.pop("/api/datasets/ann/tales/tree/main", None)  # the second start does without the listing


def test_a_part_or_a_revision_of_a_hub_data_set(served):
    publish(served, {"en/train.txt": b"hello", "fr/train.txt": b"salut"})
    publish(served, {"old.txt": b"before"}, revision="v1")
    with pytest.raises(UserError, match="several subsets: en, fr; name one, as in hub:ann/tales/fr"):
        read_documents("hub:ann/tales")
    assert read_documents("hub:ann/tales/fr") == read_documents("hub:ann/tales/fr/train.txt") == ["salut"]
    assert read_documents("hub:ann/tales/*/train.txt") == ["hello", "salut"]
    assert read_documents("hub:ann/tales@v1") == ["before"]
    for entry, message in [("hub:ann/tales/de", "has no text"), ("hub:tales", "write hub:owner/name")]:
        with pytest.raises(UserError, match=message):
            read_documents(entry)


def test_a_hub_data_set_larger_than_the_disk_is_not_begun(served):
    publish(served, {"train.txt": None}, size=10**18)
    with pytest.raises(UserError, match=r"needs 1,000,000,000\.0 GB.*name a part"):
        read_documents("hub:ann/tales")


@pytest.mark.parametrize("name", ["wikitext-2", "minimind", "hub:ann/none"])
def test_a_failed_download_is_an_error(served, name):
    with pytest.raises(UserError, match=r"could not download .*404.*--data"):
        read_documents(name)


def test_a_hub_tokenizer(served, tmp_path):
    BYTES.with_chat(True).save(tmp_path / "saved")
    served |= {
        f"/someone/model/resolve/main/{f.name}": f.read_bytes() for f in (tmp_path / "saved").iterdir()
    }
    tokenizer = load_tokenizer("someone/model")
    assert tokenizer.fingerprint == BYTES.fingerprint and tokenizer.chat
    with pytest.raises(UserError, match=r"someone/other .*has no tokenizer\.json"):
        load_tokenizer("someone/other")


def test_the_minimind_tokenizer_is_checked_and_kept(served, shared_data):
    with pytest.raises(UserError, match=r"could not download .*404"):
        load_tokenizer("minimind")
    served["/model/tokenizer.json"] = b"{}"
    with pytest.raises(UserError, match="checksum"):
        load_tokenizer("minimind")
    served |= {f"/model/{file.name}": file.read_bytes() for file in (shared_data / "minimind").iterdir()}
    for _ in range(2):
        tokenizer = load_tokenizer("minimind")
        assert (tokenizer.vocab_size, tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id) == (6400, 0, 1, 2)
        served.clear()
