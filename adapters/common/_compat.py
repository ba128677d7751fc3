"""The private names of libraries that both adapters meet."""

ATTENTION_SETTING = "_attn_implementation_internal"  # in a config of transformers
COMPILER = "torch._dynamo"
TEST_RUNNERS = "_pytest", "pluggy"
