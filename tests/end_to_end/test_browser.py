"""The page in a real browser, beside a Python device and one in Node, on loopback."""

import json
import os
import shutil
import sys
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load_file

import fedpriv
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.page_files import PAGE_FILES
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.services import free_port
from fedpriv.runs.store.records import read_records

playwright = pytest.importorskip("playwright.sync_api")
TOOLS = [
    shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    for name in ("chromium", "nginx", "node")
]
pytestmark = pytest.mark.skipif(
    not (all(TOOLS) and (PAGE_FILES / "kernel.wasm").exists()),
    reason="needs chromium, nginx, Node and 'make page'",
)
DEPLOY = [sys.executable, "-m", "fedpriv", "deploy"]
NODE_CLIENT = Path(__file__).parents[2] / "clients/web/dist/device.js"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
TEXT = "i want to go home. <img src=x onerror=alert(1)> how are you today xyzzy"
expect = playwright.expect
expect.set_options(timeout=120_000)


@pytest.fixture
def phone():
    """Open a link in a browser profile of its own."""
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=TOOLS[0], args=OFFLINE)

        def open_link(link):
            page = browser.new_context(viewport={"width": 360, "height": 700}).new_page()
            page.set_default_timeout(120_000)
            page.sent, page.dialogs = [], []
            page.on("request", lambda request: page.sent.append(request))
            page.on("dialog", lambda dialog: (page.dialogs.append(dialog.type), dialog.accept()))
            page.goto(link)
            return page

        yield open_link
        browser.close()


def test_browsers_and_other_devices_train_together(processes, cli, phone, tiny, flags, tmp_path):
    cli("deploy", "init", "server", "--host=127.0.0.1", f"--port={free_port()}")
    assert cli("deploy", "page", "server", "--host=localhost", f"--port={free_port()}")[0] == 0
    links = json.loads(cli("deploy", "invite", "server", "ann", "bob", "py", "js", "--json")[1])[
        "links"
    ]
    processes.run(*DEPLOY, "server", "server", "--detach")
    (tmp_path / "own.txt").write_text(TEXT)
    assert cli("deploy", "join", "py", links["py"])[0] == 0
    processes.start(*DEPLOY, "device", "py", "--data=own.txt")
    processes.start("node", NODE_CLIENT, "js", "--data=own.txt", f"--join={links['js']}")

    ann, bob = pages = [phone(links[name]) for name in ("ann", "bob")]
    for page in pages:
        expect(page.get_by_text("an update can reveal words")).to_be_visible()
        assert not [request for request in page.sent if "/v1/" in request.url]
        page.get_by_role("button", name="I agree").click()
        page.get_by_label("Your text").fill(TEXT)
        page.get_by_role("button", name="Add to my text").click()
        expect(page.locator("#word-count")).to_contain_text("16 words")
    expect(phone(links["ann"]).locator("#consent")).to_be_visible()
    (late := phone(links["ann"])).get_by_role("button", name="I agree").click()
    expect(late.get_by_text("has been used on another device")).to_be_visible()
    processes.wait_until(lambda: "4 of 4 online" in cli("deploy", "status", "server")[1])

    # Ann's first upload hangs until she reloads, and Bob's finds no network.
    held = []
    ann.route(
        "**/push-object",
        lambda route: (
            route.continue_()
            if len(route.request.post_data_buffer) < 1000 or held
            else held.append(route)
        ),
    )
    bob.route(
        "**/push-object",
        lambda route: (
            route.continue_()
            if len(route.request.post_data_buffer) < 1000 or len(held) > 1
            else route.abort()
        ),
    )
    settings = {name: value for name, value in tiny.items() if name != "workers"}
    settings |= {"rounds": 2, "users_per_round": 4, "out": "run", "deadline": 300}
    run = processes.start(
        *DEPLOY, "run", "server", *flags(settings), "--close-early", "--diagnostics", "--json"
    )
    processes.wait_until(lambda: ann.wait_for_timeout(50) or held)
    ann.reload()
    expect(bob.locator("#activity")).to_contain_text("Cannot reach the server")
    held.append("the network is back")

    for page in pages:
        expect(page.locator("#turns li strong")).to_have_text(
            ["Round 2: accepted", "Round 1: accepted"]
        )
    facts = json.loads(run.communicate(timeout=120)[0])
    spent = fedpriv.plan(users=4, users_per_round=4, noise_multiplier=1, rounds=2, accountant="rdp")
    assert (facts["epsilon"], facts["charged_rounds"]) == (spent.epsilon, 2)
    counts = read_records(tmp_path / "run/nonprivate_diagnostics.jsonl")
    assert [line["nonprivate_usable_updates"] for line in counts] == [4, 4]
    assert all(t.isfinite().all() for t in load_file(tmp_path / "run/model.safetensors").values())
    journal = DeviceFolder(tmp_path / "py").journal
    processes.wait_until(lambda: [one.accepted for one in journal.sent()] == [True, True])

    ann.reload()
    ann.get_by_label("Your text").fill("I want to G")
    best = next(
        word
        for word, _ in fedpriv.load(tmp_path / "run").predict("i want to", 300)
        if word[0] == "g"
    )
    ann.locator("#suggestions").get_by_role("button", name=best, exact=True).click()
    expect(ann.get_by_label("Your text")).to_have_value(f"I want to G{best[1:]} ")
    expect(ann.locator("#stored-text")).to_have_text(TEXT)
    assert ann.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [
        0,
        360,
    ]
    assert not [
        r for r in ann.sent + bob.sent if b"xyzzy" in (r.post_data_buffer or r.url.encode())
    ]

    ann.get_by_role("button", name="Pause").click()
    processes.wait_until(
        lambda: ann.wait_for_timeout(50) or "offline  ann" in cli("deploy", "status", "server")[1]
    )
    ann.get_by_role("button", name="Delete my text").click()
    expect(ann.locator("#word-count")).to_contain_text("0 words")
    bob.get_by_role("button", name="Leave").click()
    expect(bob.get_by_text("You have left")).to_be_visible()
    assert sorted(ServerFolder(tmp_path / "server").roster().devices) == ["ann", "js", "py"]
    bob.reload()
    expect(bob.get_by_text("You need an invitation")).to_be_visible()
    assert ann.dialogs + bob.dialogs == ["confirm", "confirm"]


def test_a_page_that_the_helper_hosts_masks_beside_the_other_clients(
    processes, cli, phone, tiny, flags, tmp_path
):
    server, site = (f"http://localhost:{free_port()}" for _ in range(2))
    commands = [
        f"init server --host=127.0.0.1 --port={free_port()}",
        f"helper init helper --host=127.0.0.1 --port={free_port()} --epsilon=9 --delta=1e-3 "
        "--server=server/invitation.json",
        "helper use server helper/helper.json",
        f"helper page helper --host=localhost --port={site.split(':')[2]} --server={server}",
        f"page server --host=localhost --port={server.split(':')[2]} --hosted-at={site}",
    ]
    for command in commands:
        assert cli("deploy", *command.split())[0] == 0
    links = json.loads(cli("deploy", "invite", "server", "ann", "py", "js", "--json")[1])["links"]
    helper = processes.start(*DEPLOY, "helper", "run", "helper", "--detach")
    processes.run(*DEPLOY, "server", "server", "--detach")
    (tmp_path / "own.txt").write_text(TEXT)
    cli("deploy", "join", "py", links["py"])
    cli("deploy", "helper", "use", "py", "helper/helper.json")
    processes.start(*DEPLOY, "device", "py", "--data=own.txt")
    shutil.copy(tmp_path / "own.txt", tmp_path / "js.txt")
    node = ["node", NODE_CLIENT, "js", "--data=js.txt", "--helper=helper/helper.json"]
    processes.start(*node, f"--join={links['js']}")
    assert helper.wait() == 0
    assert httpx.get(server, trust_env=False).status_code == 404

    ann = phone(links["ann"])
    expect(ann.get_by_text("know that address to be the helper's")).to_be_visible()
    expect(ann.locator("#cap")).to_have_text("ε = 9 at δ = 0.001")
    expect(ann.locator("#trust-server")).to_be_hidden()
    ann.get_by_role("button", name="I agree").click()
    ann.get_by_label("Your text").fill(TEXT)
    ann.get_by_role("button", name="Add to my text").click()
    processes.wait_until(lambda: "3 of 3 online" in cli("deploy", "status", "server")[1])

    settings = {name: value for name, value in tiny.items() if name != "workers"}
    settings |= {"rounds": 1, "users_per_round": 3, "deadline": 300, "training_seconds": 2}

    def assert_all_upload(out):
        run = [*DEPLOY, "run", "server", *flags(settings), f"--out={out}", "--close-early"]
        _, err = (finished := processes.start(*run, "--diagnostics")).communicate(timeout=600)
        assert (finished.returncode, "SPOILT" in err) == (0, False), err  # so every mask came off
        (counts,) = read_records(tmp_path / out / "nonprivate_diagnostics.jsonl")
        assert counts["nonprivate_uploads"] == 3

    assert_all_upload("run")
    expect(ann.locator("#turns li strong")).to_have_text(["Round 1: accepted"])
    ann.get_by_label("Your text").fill("I want ")
    expect(ann.locator("#suggestions button")).to_have_count(3)
    to_the_helper = {request.method for request in ann.sent if request.url.startswith(site)}
    assert to_the_helper == {"GET"}
    caveats = fedpriv.statement(tmp_path / "run").caveats
    assert [code for code in caveats if "page" in code] == ["helper_page"]

    # From here on, reading the Node device's file never ends. Its upload must leave all the same.
    (tmp_path / "js.txt").unlink()
    os.mkfifo(tmp_path / "js.txt")
    assert_all_upload("blocked")
    assert "Stopped the helper" in cli("deploy", "helper", "stop", "helper")[1]
