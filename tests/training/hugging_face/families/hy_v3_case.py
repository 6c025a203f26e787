from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import EXPERTS

HUNYUAN = EXPERTS | {"head_dim": 16}
CASES = [
    Case("hy_v3", "hy_v3", HUNYUAN),
    Case("hy_v3_dense_last", "hy_v3", HUNYUAN | {"mlp_layer_types": ["sparse", "dense"]}, is_slow=True),
]
