"""Fails unless distilgpt2 writes the same 20 greedy tokens on the GPU as on the CPU."""

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
prompt = tokenizer("Scientists at the university, who studied", return_tensors="pt")


def generate(device):
    options = {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    return model.to(device).generate(**prompt.to(device), **options)[0, prompt.input_ids.shape[1] :].tolist()


expected, found = generate("cpu"), generate("cuda")
print(repr(tokenizer.decode(found)))
assert len(found) == 20
assert found == expected, (found, expected)
