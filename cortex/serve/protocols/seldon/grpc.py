from cortex.serve.protocols.grpc import Method

METHODS: dict[str, Method] = {}
