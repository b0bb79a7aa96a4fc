"""What the columns of a study mean, and how each site's file maps onto them."""
