"""DataLayer, which joins the stages."""
