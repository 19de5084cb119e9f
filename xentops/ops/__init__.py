"""Each op with its shape rule, implementation, pullback and public function."""
