"""The private names of other libraries that both adapters depend on."""

ATTENTION_SETTING = "_attn_implementation_internal"  # an attribute of a transformers config
COMPILER = "torch._dynamo"
TEST_RUNNERS = "_pytest", "pluggy"
