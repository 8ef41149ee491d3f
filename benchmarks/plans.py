"""Print the table of docs/plan.md: the best layout of three published models' shapes, on several clusters."""

from transformers import AutoConfig

from megalign.bridge.architecture import read_architecture
from megalign.cli.plan import GIB, HEADINGS, row
from megalign.training.config import load_run
from megalign.training.plan import Cluster, Search

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "tie_word_embeddings": False}
MODELS = {
    "Llama 3.1 8B": LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "Llama 3.1 70B": LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "Qwen3-235B-A22B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "num_hidden_layers": 94,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
    },
}
SETTINGS = ["model=any", "data.max_length=8192", "train.batch_size=512"]


def table():
    yield f"| model | GPUs | {' | '.join(HEADINGS)} |\n" + "|---" * (2 + len(HEADINGS)) + "|"
    for name, config in MODELS.items():
        model = read_architecture(AutoConfig.for_model(**config))
        for gpus in (8, 64, 256, 1024):
            for extra in ([], ["lora.rank=16"]):
                search = Search(load_run("sft", SETTINGS + extra, needs_data=False), model, Cluster(gpus, 80 * GIB, 8))
                if best := search.fitting(search.costs(), 1):
                    settings, *figures = row(best[0])
                    keys = " ".join([settings.replace("parallel.", ""), *extra])
                    yield f"| {name} | {gpus:,} | `{keys}` | {' | '.join(figures)} |"
                    break


if __name__ == "__main__":
    print(*table(), sep="\n")
