"""What a Python process is for, from its command line."""

PROGRAM, LAUNCHER, TOOL = "program", "launcher", "tool"

# They start the job and wait for it.
_LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands", "deepspeed", "deepspeed.launcher"),
    *("horovodrun", "fabric", "conda", "mamba", "poetry", "pipenv", "pdm", "hatch", "dvc"),
)
# They run before the job or beside it.
_TOOLS = (
    *("pip", "pip3", "venv", "ensurepip", "virtualenv", "tensorboard", "stepwatch"),
    *("aws", "gcloud", "gsutil", "hf", "huggingface-cli"),
)
_FLAGS_WITH_VALUE = "WX"


def find_script(arguments: list[str]) -> tuple[str, list[str]]:
    """Of the arguments of `python`: the script's path or the module's name, and its arguments.

    The name is empty for `-c`, for standard input and for a prompt.
    """
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if word == "--check-hash-based-pycs":
            del rest[:1]
        elif not word.startswith("-") or word == "-":
            return "" if word == "-" else word, rest
        elif not word.startswith("--"):
            for place, flag in enumerate(word[1:], 2):
                if flag in "cm" + _FLAGS_WITH_VALUE:
                    value = word[place:] or (rest.pop(0) if rest else "")
                    if flag in "cm":
                        return value if flag == "m" else "", rest
                    break
    return "", []


def find_role(script: str) -> str:
    """A file such as `accelerate.py` is the user's own."""
    name = script.rpartition("/")[2]
    for role, names in ((LAUNCHER, _LAUNCHERS), (TOOL, _TOOLS)):
        if name in names or any("." in known and name.startswith(f"{known}.") for known in names):
            return role
    return TOOL if name in ("tensorboard.main", "gcloud.py") else PROGRAM
