"""Turns text into tokens and back. Workers never see text.

model.py           loads a model's tokenizer, chat template and defaults, and encodes prompts
normalise.py       puts a conversation (conversation.py) into one shape, whichever API it came from
attachments.py     turns its images into marks, and other attachments into notes; images.py checks an image
prompt/            renders it with the chat template
grammar/           constrains the reply to valid tool calls or a JSON schema
output/            turns the reply's tokens into text, reasoning and tool calls
learning/          finds out from the chat template how the model writes reasoning and tool calls
formats.py         describes that, for the grammar and the parser; call_format.py the part about calls
"""
