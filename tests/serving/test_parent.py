"""The parent, over children that do nothing else than answer it."""

import subprocess
import sys

HOST = """
import asyncio, os, signal, time
from functools import partial
from espalier.serving import parent

parent.METRICS_SECONDS, parent.CHECK_SECONDS, parent.MOST_SILENT_CHECKS = 0.3, 0.1, 20

def worker(work, link):
    async def run():
        link.loop = asyncio.get_running_loop()
        link.ready()
        await work(link)
    asyncio.run(run())

async def idle(link):
    await asyncio.sleep(600)

async def block_the_loop(link):
    time.sleep(600)

async def freeze(link):
    os.kill(os.getpid(), signal.SIGSTOP)

async def scrape_often(link):
    reported = None
    while reported != "2":
        scrape = link.all_metrics()
        await asyncio.sleep(0.05)
        if scrape.done() and (count := scrape.result().split()[-1][:1].decode()) != reported:
            print("replaced", reported := count, flush=True)
    os.kill(os.getppid(), signal.SIGTERM)
    await idle(link)

with parent.Parent(grace=1) as host:
    for first in (block_the_loop, freeze, scrape_often):
        host.start(parent.WORKER, partial(worker, idle), partial(worker, first))
    host.keep_running()
"""


def test_hung_workers_are_replaced_and_hold_up_no_scrape_meanwhile():
    ended = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True, timeout=120)
    lines = ended.stdout.splitlines()
    hung = [number for number, line in enumerate(lines) if "it gave no answer for 2 s" in line]
    assert (ended.returncode, len(hung)) == (0, 2), ended
    assert lines.index("replaced 0") < hung[0] and "replaced 2" in lines
