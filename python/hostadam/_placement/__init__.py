"""Where each parameter's parts live, and what that costs. Nothing here touches a tensor."""
