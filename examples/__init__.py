"""Programs that train on a layer. Run each from the checkout as `python -m examples.NAME`."""
