from tests.training.hugging_face.conftest import saved  # noqa: F401
