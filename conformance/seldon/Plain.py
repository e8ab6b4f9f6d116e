"""Has no base class, and the least that a model needs."""


class Plain:
    def predict(self, X, features_names):
        return X
