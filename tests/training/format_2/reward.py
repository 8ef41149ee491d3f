def length(prompts, completions, rows):
    return [len(text.encode()) / 10 for text in completions]
