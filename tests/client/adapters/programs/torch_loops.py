"""Plain PyTorch loops. Each runs in a fork under the automatic hooks, as the job of its own name.

It prints what each one returns, as JSON.
"""

import functools
import json
import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import stepwatch
from stepwatch.client.adapters import automatic
from stepwatch.client.measure.meter import Meter

WAIT_SECONDS = 0.03
LOOPS = []


@functools.cache
def get_run():
    return stepwatch.init(multiprocessing.current_process().name)


if "--bare" not in sys.argv:
    automatic.install(get_run)

import torch  # noqa: E402
import torch._dynamo  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402


def loop(function):
    LOOPS.append(function)
    return function


def load(batches, seconds=0):
    def collate(rows):
        time.sleep(seconds)
        return torch.stack(rows)

    return DataLoader(torch.randn(batches * 2, 4), batch_size=2, collate_fn=collate)


def make(kind=torch.optim.SGD):
    model = torch.nn.Linear(4, 1)
    return model, kind(model.parameters(), lr=0.01)


def train(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


@loop
def slow_loader():
    model, optimizer = make()
    slow = lambda batch: time.sleep(WAIT_SECONDS / 3) or model(batch)  # noqa: E731
    return [train(slow, optimizer, batch) for batch in load(4, WAIT_SECONDS)]


@loop
def accumulation():
    (model, optimizer), losses = make(), [0, 0, 0]
    for index, batch in enumerate(load(9, WAIT_SECONDS)):
        time.sleep(WAIT_SECONDS / 3)
        loss = model(batch).square().mean() / 3
        loss.backward()
        losses[index // 3] += loss.item()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    return losses


@loop
def evaluation():
    (model, optimizer), losses = make(), []

    def train_and_break():
        for index, batch in enumerate(load(5)):
            losses.append(train(model, optimizer, batch))
            if index == 1:
                break

    with torch.no_grad():
        for batch in load(3):
            model(batch)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        train_and_break()
        for batch in load(3):
            with mode():
                model(batch)
    with torch.no_grad():
        for first, second in zip(load(3), load(3), strict=True):
            model(first + second)
    return losses


@loop
def evaluation_while_accumulating():
    (model, optimizer), losses = make(), [0, 0]
    for index, batch in enumerate(load(4)):
        loss = model(batch).square().mean()
        loss.backward()
        losses[index // 2] += loss.item()
        if index % 2:
            optimizer.step()
        with torch.no_grad():
            for other in load(2):
                model(other)
    return losses


@loop
def no_loader():
    (model, optimizer), losses = make(), []
    for _ in range(4):
        time.sleep(WAIT_SECONDS / 3)
        losses.append(train(model, optimizer, torch.randn(2, 4)))
        with torch.no_grad():
            time.sleep(WAIT_SECONDS)
    return losses


@loop
def preloaded():
    (model, optimizer), losses = make(), []
    for _ in range(2):
        batches = [batch - batch.mean() for batch in load(3)]
        losses += [train(model, optimizer, batch) for batch in batches]
    return losses


@loop
def prefetched():
    (model, optimizer), batches = make(), iter(load(4))
    with ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(next, batches) for _ in range(4)]
        return [train(model, optimizer, future.result()) for future in futures]


@loop
def accelerated():
    from accelerate import Accelerator

    accelerator, losses = Accelerator(cpu=True), []
    model, optimizer, training, validation = accelerator.prepare(*make(), load(2), load(3))
    for _ in range(2):
        losses += [train(model, optimizer, batch) for batch in training]
        for batch in validation:
            with torch.no_grad():
                model(batch)
    return losses


def train_gan(batches):
    critic, generator, losses = make(), make(), []
    for index, batch in enumerate(batches):
        losses.append(train(*critic, batch))
        if index % 2:
            train(*generator, batch)
    return losses


@loop
def gan():
    return train_gan(load(4))


@loop
def gan_with_no_loader():
    return train_gan(torch.randn(4, 2, 4))


@loop
def wrapped_optimizer():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            self.inner = torch.optim.SGD(parameters, lr)
            super().__init__(self.inner.param_groups, {})

        def step(self):
            self.inner.step()

    model, optimizer = make(Wrapper)
    return [train(model, optimizer, batch) for batch in load(4)]


@loop
def failing_optimizer():
    model, optimizer = make()
    try:
        optimizer.step(lambda: 1 / 0)
    except ZeroDivisionError:
        return [train(model, optimizer, batch) for batch in load(4)]


@loop
def scaler():
    (model, optimizer), losses, scaler = make(), [], torch.amp.GradScaler("cpu")
    for index, batch in enumerate(load(4)):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        scaler.scale(loss).backward()
        if index == 1:
            model.bias.grad.fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() == 2**15
    return losses


@loop
def lbfgs():
    model, optimizer = make(torch.optim.LBFGS)

    def closure(batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(functools.partial(closure, batch)).item() for batch in load(4)]


@loop
def default_device():
    model, optimizer = make()
    with torch.device("cpu"):
        return [train(model, optimizer, batch) for batch in load(4)]


def compile_and_count(function):
    """What TorchDynamo did, which must be what it does without the hooks."""
    losses = function(functools.partial(torch.compile, backend="eager"))
    counters = torch._dynamo.utils.counters
    compilations = torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.total()
    work = [compilations, dict(counters["stats"]), counters["graph_break"].total()]
    return {"losses": losses, "work": work}


@loop
def compiled_model():
    model, optimizer = make()

    def forward(batch):
        with torch.no_grad():
            batch = batch * 2
        return model(batch)

    return compile_and_count(lambda jit: [train(jit(forward), optimizer, b) for b in load(4)])


@loop
def compiled_step():
    model, optimizer = make(torch.optim.Adam)
    return compile_and_count(lambda jit: [jit(train)(model, optimizer, b) for b in load(4)])


@loop
def compiled_optimizer():
    model, optimizer = make(torch.optim.Adam)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return compile_and_count(lambda _: [train(model, optimizer, b) for b in load(4)])


@loop
def compiled_loop():
    model, optimizer = make()

    def epoch(loader):
        losses = []
        for batch in loader:
            losses.append(train(model, optimizer, batch))
        return losses

    return compile_and_count(lambda jit: jit(epoch)(load(4)))


@loop
def scripted():
    @torch.jit.script
    def double(batch):
        with torch.no_grad():
            return batch * 2

    model, optimizer = make()
    return [train(model, optimizer, double(batch)) for batch in load(4)]


@loop
def own_steps():
    model, optimizer = make()
    for index, batch in enumerate(load(6)):
        if index in (2, 3):
            with get_run().step():
                train(model, optimizer, batch)
        else:
            train(model, optimizer, batch)


@loop
def only_loading():
    make()
    return sum(len(batch) for batch in load(4))


@loop
def broken_client():
    get_run()
    Meter.begin = None
    model, optimizer = make()
    return [train(model, optimizer, batch) for batch in load(4)]


def run_loop(function, results):
    torch.manual_seed(0)
    results.put(function())


torch.set_num_threads(1)
forking, returned = multiprocessing.get_context("fork"), {}
for function in LOOPS:
    name, results = function.__name__, forking.SimpleQueue()
    if "--bare" in sys.argv and name in ("own_steps", "broken_client"):
        continue
    child = forking.Process(target=run_loop, args=(function, results), name=name)
    child.start()
    child.join()
    assert child.exitcode == 0, name
    returned[name] = results.get()
print(json.dumps(returned))
