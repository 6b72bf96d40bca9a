"""One module an op: its public function, its validation, its reference and its kernel route."""
